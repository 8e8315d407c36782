"""Packs a new store from its model, or finishes the one that an earlier process began."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import islice
from pathlib import Path

from pinfer_tune.model.checkpoint import Weights
from pinfer_tune.store import catalog
from pinfer_tune.store.checksums import table_bytes
from pinfer_tune.store.conversion import BadWeightsError, Job, Packer, Slab
from pinfer_tune.store.layout import Packing
from pinfer_tune.store.origin import Origin
from pinfer_tune.store.store import RECORDS, TENSORS, Store, store_name
from pinfer_tune.store.threads import in_order, packing_threads
from pinfer_tune.store.unfinished import UnfinishedStore
from pinfer_tune.store.writing import check_space, matching_store, write_small_files, writing_in
from pinfer_tune.system.file_state import FileState
from pinfer_tune.system.progress import Reporter


def _watch(weights: Weights) -> Callable[[], None]:
    """Returns a check that the files of the weights are as they were when they were opened."""
    states: list[FileState] = weights.file_states() if hasattr(weights, "file_states") else []

    def check() -> None:
        for state in states:
            state.check()

    return check


def _end_of_section() -> Slab:
    return Slab(ends_section=True)


def _jobs(packer: Packer, packing: Packing, file: str) -> Iterator[Job]:
    tensors = (packer.tensor_jobs(name, tensor) for name, tensor in packing.tensors.items())
    for section in [packer.record_jobs()] if file == RECORDS else tensors:
        yield from section
        yield _end_of_section


def _fill(
    store: UnfinishedStore, packing: Packing, weights: Weights, threads: int, reporter: Reporter
) -> None:
    packer, start = Packer(packing, weights), store.journal
    with store.norms.open("rb") as norms:
        packer.load_down_norms(norms)
    label = "Packing" if packing.quant == "own" else f"Packing at {packing.quant}"
    left_bytes = max(start.total_bytes - start.written_bytes, 1)
    with reporter.task(label) as update, store.appending():
        for file in (RECORDS, TENSORS):  # in turn, since the records yield the norms of down
            jobs = islice(_jobs(packer, packing, file), start.slabs.get(file, 0), None)
            with closing(in_order(jobs, threads)) as slabs:
                for slab in slabs:
                    store.append(file, slab)
                    update((store.journal.written_bytes - start.written_bytes) / left_bytes)


def pack_store(
    root: Path, origin: Origin, packing: Packing, reporter: Reporter, memory_bytes: int | None
) -> Store:
    """Replaces any store of the same name that is packed differently, once the new one is whole."""
    weights, manifest = origin.weights, origin.manifest(packing)
    name = store_name(manifest.weights, manifest.quant, manifest.record, manifest.order)
    check_source = _watch(weights)
    with writing_in(root), catalog.resuming(root, name, discard_on=BadWeightsError) as folder:
        if found := matching_store(root / name, packing):  # written while we waited for our turn
            catalog.discard_unfinished(folder)
            return found
        store = UnfinishedStore(folder, manifest, check_source)
        store.take_up()
        left_bytes = store.journal.total_bytes - store.journal.written_bytes
        scratch_bytes = getattr(weights, "scratch_bytes", 0)
        check_space(root, left_bytes + table_bytes(left_bytes) + scratch_bytes, besides=name)
        store.verify(reporter)
        _fill(store, packing, weights, packing_threads(packing, weights, memory_bytes), reporter)
        conversion = store.journal.tally.conversion()
        if conversion.notable:
            reporter.note(conversion.sentence)
        manifest = replace(manifest, conversion=conversion)
        write_small_files(store.store_folder, manifest, origin.description.tokenizer)
        catalog.install(store.store_folder, root / name)
        catalog.discard_unfinished(folder)
    return Store.open(root / name)
