"""What packing cost: a store's outputs against those of the user's own file, measured once."""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from tempfile import NamedTemporaryFile

from pinfer_tune.deploy.prepared import Prepared
from pinfer_tune.deploy.source import local_files
from pinfer_tune.deploy.texts import builtin_texts
from pinfer_tune.engine.assembly import EngineSpec
from pinfer_tune.hooks import registry
from pinfer_tune.measure.backends import TRUSTED
from pinfer_tune.measure.quality import QUALITY_TOKENS, Quality, SourceLoss, compare_outputs
from pinfer_tune.measure.source_model import SourceModel
from pinfer_tune.model.checkpoint import StreamingReader
from pinfer_tune.model.weight_types import Floats
from pinfer_tune.store.repair import call_worker
from pinfer_tune.store.store import Manifest, Store, small_files_folder
from pinfer_tune.system.atomic import atomic_file
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.files import check_version, read_json, validate
from pinfer_tune.system.memo import digest
from pinfer_tune.system.progress import Reporter

SCHEMA_VERSION = 1
FILE_NAME = "source-loss.json"

# The passages do not follow --context or --text, so that one figure holds for every config.
_PASSAGES = 2
_PASSAGE_TOKENS = QUALITY_TOKENS // _PASSAGES
_FLOAT_BYTES = 4


def _unchanged(manifest: Manifest) -> bool:
    """A GGUF that keeps its matrices counts too, although its routers are rounded to f16."""
    if not (conversion := manifest.conversion):
        return False
    kept_its_matrices = conversion.share < 0.5 and not conversion.notable
    return conversion.error == 0 or kept_its_matrices


def _passages(store: Store) -> list[list[int]]:
    model = store.architecture
    if not (shape := model.transformer):
        return [list(range(min(model.replay_tokens, _PASSAGE_TOKENS)))]
    length = min(_PASSAGE_TOKENS, shape.trained_context, shape.context_limit or _PASSAGE_TOKENS)
    tokenizer, lines = store.load_tokenizer(), builtin_texts().evaluation.splitlines(keepends=True)
    starts = (index * len(lines) // _PASSAGES for index in range(_PASSAGES))
    return [tokenizer.encode("".join(lines[start:]))[:length] for start in starts]


def _write_by_token(parts: Iterable[Floats], width: int, path: Path) -> None:
    """Each part has some of the columns of [tokens, width], which may not fit in memory."""
    with path.open("r+b") as file:
        first = 0
        for part in parts:
            for token, values in enumerate(part):
                os.pwrite(file.fileno(), values.tobytes(), _FLOAT_BYTES * (token * width + first))
            first += part.shape[1]


def _write_expected(name: str, folder: Path, path: Path, reporter: Reporter) -> list[list[int]]:
    """Gives the passages, and writes the outputs that the model's own file has for them."""
    store, reader = Store.open(folder), registry.reader(name)
    model, passages = store.architecture, _passages(store)
    source = SourceModel(model, reader.weights(reader.describe(name)))
    with reporter.task("Measuring the loss against the model's file") as update:
        if model.transformer:
            _write_by_token(source.logits(passages, update), model.transformer.vocab, path)
        else:
            outputs = source.replayed(len(passages[0]), update)
            _write_by_token(outputs, len(model.layers) * model.hidden, path)
    return passages


def _judge(spec: EngineSpec, passages: list[list[int]], path: Path) -> Quality:
    with path.open("rb") as expected:
        return compare_outputs(spec, passages, expected, decode=False)


def _measure(prepared: Prepared, reporter: Reporter) -> SourceLoss:
    """In two workers, one after the other, so that each has the whole memory budget."""
    with NamedTemporaryFile() as file:
        path, folder = Path(file.name), prepared.store.folder
        passages = call_worker(partial(_write_expected, prepared.model, folder, path, reporter))
        plain = replace(prepared, backend=TRUSTED[0], context=max(map(len, passages)), profile=None)
        fixed = {"selector": prepared.store.architecture.selectors[0]}
        spec = plain.spec(plain.fitter().nearest(fixed))
        quality = call_worker(partial(_judge, spec, passages, path))
    return SourceLoss(quality.kl, quality.top1_agreement, quality.error)


def _read(path: Path) -> SourceLoss | None:
    """None if the file is missing or damaged."""
    with suppress(InputError):
        content = read_json(path)
        check_version(content.get("schema_version"), SCHEMA_VERSION, path)
        if content.pop("checksum", None) == digest(content):
            return validate(SourceLoss, content, path)
    return None


def _is_on_hub(model: str) -> bool:
    with suppress(InputError):
        reader = registry.reader(model)
        return isinstance(reader, StreamingReader) and reader.is_on_hub(model)
    return False


def source_loss(prepared: Prepared, reporter: Reporter) -> SourceLoss:
    """Its figures are None for made-up weights, and where the model's file is no longer here."""
    store = prepared.store
    if _unchanged(store.manifest):
        return SourceLoss(0, 1) if store.architecture.transformer else SourceLoss(source_error=0)
    folder = small_files_folder(store.folder)
    if kept := _read(store.folder / FILE_NAME) or _read(folder / FILE_NAME):
        return kept
    if not local_files(prepared.model):
        if _is_on_hub(prepared.model):
            reporter.note(
                "The loss against the model's file is not measured, since its weights are not on "
                "this machine. It will be once they are downloaded, such as with `hf download`."
            )
        return SourceLoss()
    loss = _measure(prepared, reporter)
    content = {"schema_version": SCHEMA_VERSION, **asdict(loss)}
    with suppress(InputError), atomic_file(folder / FILE_NAME) as file:  # it only saves time
        file.write(json.dumps(content | {"checksum": digest(content)}).encode())
    return loss
