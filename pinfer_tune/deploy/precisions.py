"""The precisions that a model is on offer in: its files, or our own conversions. Headers only."""

from collections import Counter
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from pinfer_tune.deploy.options import Setup
from pinfer_tune.deploy.source import local_files
from pinfer_tune.deploy.store_choice import choose_packing
from pinfer_tune.hooks import registry
from pinfer_tune.model.checkpoint import Description
from pinfer_tune.model.missing_tokenizer import MissingTokenizerError
from pinfer_tune.model.spec import ModelSpec
from pinfer_tune.model.weight_types import Precision
from pinfer_tune.store.layout import Packing
from pinfer_tune.store.store import is_packed_store
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.progress import Reporter

_CONVERSIONS: dict[Precision, float] = {"f16": 16, "q8_0": 8.5, "q4_0": 4.5}  # bits a weight
_LEAST_CONVERTED_BITS = 8  # a file with fewer would lose twice
_READERS = 8  # of headers, which mostly wait for the network


@dataclass(frozen=True)
class Offer:
    description: Description
    quant: Precision | None  # None keeps the file's own types

    @property
    def model(self) -> str:
        return self.description.name

    @cached_property
    def packing(self) -> Packing:
        return choose_packing(self.description, Setup(quant=self.quant))

    @property
    def name(self) -> str:
        """As people call it, such as Q4_K_M."""
        reader = registry.reader(self.model)
        called = reader.precision_name(self.model) if hasattr(reader, "precision_name") else ""
        return self.quant or called or self.packing.layout.quant.upper()

    def applied_to(self, setup: Setup) -> Setup:
        return replace(setup, quant=self.quant)


def describe_shapes(name: str) -> Description:
    """A plan needs only the model's shapes, so it may lack its tokenizer."""
    try:
        return registry.reader(name).describe(name)
    except MissingTokenizerError as error:
        return error.description


def _of_collection(names: Sequence[str], reporter: Reporter) -> list[Description]:
    """One file of a type that we lack does not hide the others."""

    def described(name: str) -> Description | InputError:
        try:
            return describe_shapes(name)
        except InputError as error:
            return error

    with ThreadPoolExecutor(_READERS) as pool:
        results = [
            described(names[0]),
            *pool.map(described, names[1:]),
        ]  # which share its tokenizer
    errors = [one for one in results if isinstance(one, InputError)]
    if len(errors) == len(results):
        raise errors[0]
    for error in errors:
        reporter.note(f"Left out: {error}.")
    return [one for one in results if isinstance(one, Description)]


def _descriptions(model: str, reporter: Reporter, *, at_hand: bool) -> list[Description]:
    names = [name for name in registry.collection(model) if not at_hand or local_files(name)]
    if names:
        return _of_collection(names, reporter)
    return [describe_shapes(registry.resolve(model, reporter))]


def _with_conversions(description: Description) -> list[Offer]:
    if is_packed_store(Path(description.name)):
        return [Offer(description, None)]
    if not description.own_quants:
        return [Offer(description, quant) for quant in _CONVERSIONS]
    own = Offer(description, None)
    own_bits = own.packing.bits
    smaller = (quant for quant, bits in _CONVERSIONS.items() if bits + 1 < own_bits)
    return [own, *(Offer(description, q) for q in smaller if own_bits >= _LEAST_CONVERTED_BITS)]


def offers(
    models: Sequence[str], reporter: Reporter, *, convert: bool = True, at_hand: bool = False
) -> list[Offer]:
    """The largest first. With `at_hand`, a repository offers only files that are downloaded.

    A checkpoint or a single precise file is also offered as our conversions, if we may `convert`.
    """
    found = {one.name: one for m in models for one in _descriptions(m, reporter, at_hand=at_hand)}
    every = list[Offer]()
    for description in found.values():
        converts = convert and (len(found) == 1 or not description.own_quants)
        every += _with_conversions(description)[: None if converts else 1]
    return sorted(every, key=lambda offer: -offer.packing.weight_bytes)


def shapes_of(model: ModelSpec) -> Hashable:
    """What every precision of a model has in common."""
    sizes = tuple((ffn.experts, ffn.neurons) for ffn in model.ffns)
    return model.hidden, model.transformer.vocab if model.transformer else 0, sizes


def check_one_model(found: Sequence[Offer]) -> None:
    first, *others = (offer.description for offer in found)
    for other in others:
        if shapes_of(other.architecture) != shapes_of(first.architecture):
            raise InputError(
                f"{first.name} and {other.name} are not one model, since their shapes "
                "differ; give each by itself"
            )


def of_the_main_model(found: Sequence[Offer], reporter: Reporter) -> list[Offer]:
    """Most files must be of one model. Beside them, a repository may hold a draft model."""
    shapes = {offer.model: shapes_of(offer.description.architecture) for offer in found}
    ((main, count),) = Counter(shapes.values()).most_common(1)
    if 2 * count <= len(shapes):
        check_one_model(found)
    for name in (name for name, own in shapes.items() if own != main):
        reporter.note(f"Left out: {name} is another model, since its shapes differ.")
    return [offer for offer in found if shapes[offer.model] == main]
