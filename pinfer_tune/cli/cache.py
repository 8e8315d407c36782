"""`pinfer-tune cache`"""

import sys
from dataclasses import asdict
from pathlib import Path

import click

from pinfer_tune.cli import output
from pinfer_tune.cli.options import json_option, store_dir_option
from pinfer_tune.store import catalog
from pinfer_tune.store.origin import find_origin
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.progress import printable
from pinfer_tune.system.units import format_size


def _entries_named(entries: list[catalog.Entry], name: str, root: Path) -> list[catalog.Entry]:
    names = (name, str(Path(name).resolve()) if name else None)
    found = [e for e in entries if name in ("all", e.name) or (e.model and e.model in names)]
    if not found and name != "all":
        raise InputError(
            f"{root} has no store or model named {name!r}; `pinfer-tune cache` lists them"
        )
    return found


def _why_only_copy(folder: Path) -> str | None:
    """None if the store can be packed again from files on this machine."""
    try:
        find_origin(folder)
    except InputError as error:
        return str(error)
    return None


def _confirm_deletion(root: Path, entries: list[catalog.Entry]) -> None:
    """Asks about every store that could not be packed again, before any store is deleted."""
    for entry in entries:
        if not (reason := _why_only_copy(root / entry.name)):
            continue
        warning = f"{entry.name} may be the only copy of its weights: {reason}"
        if not (sys.stdin and sys.stdin.isatty()):
            raise InputError(f"{warning}; nothing was deleted, so add --yes if you are sure")
        if not click.confirm(printable(f"{warning}. Delete it?"), err=True):
            raise InputError("nothing was deleted")


@click.command()
@click.option(
    "--delete",
    "to_delete",
    multiple=True,
    metavar="NAME",
    help="Delete a store, a model's stores, or `all`. Repeats.",
)
@click.option("--yes", is_flag=True, help="Delete even the only copy of a model, without asking.")
@store_dir_option
@json_option
def cache(to_delete: tuple[str, ...], yes: bool, store_dir: Path | None, as_json: bool) -> None:
    """List the packed stores, or delete some.

    A deleted store is packed again when it is next needed. Where its model is gone or has other
    weights now, it is the only copy, and is deleted only if you confirm it.
    """
    root = catalog.root_of(store_dir)
    catalog.finish_deletions(root)
    entries = catalog.entries(root)
    deleted = list(
        dict.fromkeys(entry for name in to_delete for entry in _entries_named(entries, name, root))
    )
    if not yes:
        _confirm_deletion(root, deleted)
    for entry in deleted:
        catalog.delete(root, entry.name)
    kept = [entry for entry in entries if entry not in deleted]
    reasons = {entry: _why_only_copy(root / entry.name) for entry in kept}

    if as_json:
        stores = [asdict(entry) | {"only_copy": bool(reasons[entry])} for entry in kept]
        output.print_json(
            {"folder": str(root), "stores": stores, "deleted": [e.name for e in deleted]}
        )
        return
    for entry in deleted:
        output.print_line(f"Deleted {entry.name} ({format_size(entry.size_bytes)}).")
    if kept:
        rows = ((e.name, e.model or "(cannot be opened)", format_size(e.size_bytes)) for e in kept)
        output.print_table(rows, ["store", "model", "size"])
    for entry, reason in reasons.items():
        if reason:
            output.print_line(f"{entry.name} is the only copy here: {reason}.")
    output.print_line(f"{format_size(sum(e.size_bytes for e in kept))} of stores in {root}")
