"""Has a damaged store repaired from its model, so that the work that met the damage can go on.

The repair itself runs in a worker, which keeps the readers' libraries out of the memory budget.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

from pinfer_tune.system import pauses
from pinfer_tune.system.errors import DamagedStoreError, InputError, RunError

T = TypeVar("T")

_left_to_caller = False


def leave_to_caller() -> None:
    """For a worker, whose time and memory are being measured. Its caller repairs, and retries."""
    global _left_to_caller
    _left_to_caller = True


def _restore(damage: DamagedStoreError, model: str | None) -> None:
    from pinfer_tune.store import restore

    restore.repair(damage, model)


def _upgrade(folder: Path, model: str | None) -> None:
    from pinfer_tune.store import restore

    restore.upgrade(folder, model)


def upgrade(folder: Path, model: str | None) -> None:
    """Gives a version 1 store its checksums."""
    from pinfer_tune.system import worker  # which imports this module

    worker.call(partial(_upgrade, folder, model))


def repair(damage: DamagedStoreError, model: str | None = None) -> None:
    """Returns once the store is sound, or raises. `model` is tried beside the store's own."""
    from pinfer_tune.system import worker  # which imports this module

    if _left_to_caller or damage.obstacle:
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
