"""Has a damaged store repaired from its model, so that the work that met the damage can go on.

The repair itself runs in a worker, which keeps the readers' libraries out of the memory budget.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from pinfer_tune.store.store import Store, is_in_place
from pinfer_tune.system import pauses, worker
from pinfer_tune.system.errors import DamagedStoreError, InputError, RunError

T = TypeVar("T")


def _restore(damage: DamagedStoreError, model: str | None) -> None:
    from pinfer_tune.store import in_place, restore

    (in_place.repair_in_place if is_in_place(damage.folder) else restore.repair)(damage, model)


def _upgrade(folder: Path, model: str | None) -> None:
    from pinfer_tune.store import restore

    restore.upgrade(folder, model)


def repair(damage: DamagedStoreError, model: str | None = None) -> None:
    """Returns once the store is sound, or raises. `model` is tried beside the store's own."""
    if worker.is_worker or damage.obstacle:
        raise damage
    started = pauses.awake_s()
    try:
        worker.call(partial(_restore, damage, model))
    except DamagedStoreError:
        raise
    except (InputError, RunError) as error:
        raise DamagedStoreError(damage.folder, damage.cause, str(error)) from error
    pauses.add(pauses.awake_s() - started)  # so that no measurement or time limit counts it


def with_repairs(job: Callable[[], T], model: str | None = None) -> T:
    """Runs the job again after repairing each damaged store that it meets."""
    repaired = set[Path]()
    while True:
        try:
            return job()
        except DamagedStoreError as damage:
            if damage.folder in repaired and not damage.obstacle:
                obstacle = "it was damaged again right after a repair, so check the disk"
                raise DamagedStoreError(damage.folder, damage.cause, obstacle) from damage
            repair(damage, model)
            repaired.add(damage.folder)


def self_repairing(store: Store) -> Store:
    """The same store, whose reads repair any damage that they meet."""
    return replace(store, repair=partial(repair, model=store.manifest.model))


def open_store(folder: Path, model: str | None = None) -> Store:
    """Repairs a damaged store, and gives one of version 1 its checksums.

    Both use the model, which is looked for at `model` and where the store was packed from.
    """
    store = with_repairs(partial(Store.open, folder), model)
    if not store.manifest.integrity:
        worker.call(partial(_upgrade, folder, model))
        store = Store.open(folder)
    return self_repairing(store)


def call_worker(job: Callable[[], T], *limits: Any, **options: Any) -> T:
    """`worker.call`, for a job that reads a store.

    A worker's time and memory are being measured, so it repairs nothing. The repair is made from
    here, outside the job's limits, and then the job runs again.
    """
    return with_repairs(partial(worker.call, job, *limits, **options))
