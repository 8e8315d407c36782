"""Chooses between downloading a model whole, and packing it as it downloads."""

import shutil
from pathlib import Path

from pinfer_tune.model.checkpoint import (
    Description,
    Reader,
    StreamedWeights,
    StreamingReader,
    Weights,
)
from pinfer_tune.store import catalog
from pinfer_tune.store.checksums import table_bytes
from pinfer_tune.store.layout import Packing
from pinfer_tune.store.store import store_name
from pinfer_tune.system.progress import Reporter
from pinfer_tune.system.units import format_size

_MARGIN = 1.02  # for profiles and other small files


def _usage(folder: Path) -> tuple[int, int]:
    """The total and the free bytes of the disk that the folder is on, or would be on."""
    usage = shutil.disk_usage(next(one for one in (folder, *folder.parents) if one.exists()))
    return usage.total, usage.free


def _both_fit(weights: StreamedWeights, packing: Packing, root: Path) -> bool:
    pages = packing.record_bytes + sum(tensor.paged_bytes for tensor in packing.tensors.values())
    copies = 1 if packing.order == "original" else 2  # reordering writes a second store
    store, download = copies * (pages + table_bytes(pages)), weights.download_bytes
    store_disk, store_free = _usage(root)
    cache_disk, cache_free = _usage(weights.download_folder)
    if store_disk == cache_disk:  # by size, since volumes that share their space differ in st_dev
        return _MARGIN * (store + download) <= min(store_free, cache_free)
    return _MARGIN * store <= store_free and _MARGIN * download <= cache_free


def weights_to_pack(
    reader: Reader, description: Description, packing: Packing, root: Path, reporter: Reporter
) -> Weights:
    """Downloads them only if their store is still to be begun, and the disk has room for both."""
    streamed = reader.streamed(description, root) if isinstance(reader, StreamingReader) else None
    if not streamed:
        return reader.weights(description)
    unordered = store_name(streamed.identity, packing.quant, packing.record)
    ordered = store_name(streamed.identity, packing.quant, packing.record, packing.order)
    if (root / unordered).exists() or (root / ordered).exists():
        return streamed
    is_begun = any(one.store == unordered and one.share_done for one in catalog.unfinished(root))
    if not is_begun and _both_fit(streamed, packing, root.absolute()):
        return reader.weights(description)
    streamed.check()
    if reader.describe(description.name) == description:  # or else the caller plans again
        size = format_size(streamed.download_bytes)
        cause = "" if is_begun else f", since there is no room for its {size} beside the store"
        reporter.note(f"{description.name} is packed as it downloads, and not kept{cause}.")
    return streamed
