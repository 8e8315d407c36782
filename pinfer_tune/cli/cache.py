"""`pinfer-tune cache`"""

import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TypeVar

import click

from pinfer_tune.cli import output
from pinfer_tune.cli.options import json_option, store_dir_option
from pinfer_tune.hooks import registry
from pinfer_tune.store import catalog
from pinfer_tune.store.origin import find_origin
from pinfer_tune.store.store import is_in_place
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.files import user_path
from pinfer_tune.system.progress import Reporter, printable
from pinfer_tune.system.units import format_size

_AnyStore = catalog.Entry | catalog.Unfinished
Listed = TypeVar("Listed", bound=_AnyStore)


def _spellings(name: str | None) -> set[str]:
    return {name, os.path.realpath(user_path(name))} if name else set()


def _named(entries: list[Listed], names: Iterable[str]) -> list[Listed]:
    """Those with one of these names, or whose model has."""
    wanted = {one for name in names for one in _spellings(name)}
    return [entry for entry in entries if wanted & {"all", entry.name, *_spellings(entry.model)}]


def _as_listed(name: str, listed: list[_AnyStore], root: Path) -> str:
    """A model may be named as for any other command, such as by a tag."""
    if name == "all" or _named(listed, [name]):
        return name
    with suppress(InputError):
        if _named(listed, [resolved := registry.resolve(name, Reporter())]):
            return resolved
    raise InputError(f"{root} has no store or model named {name!r}; `pinfer-tune cache` lists them")


def _why_only_copy(folder: Path) -> str | None:
    """None if the store holds no weights, or can be packed again from files on this machine."""
    if is_in_place(folder):
        return None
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
    """List the stores, whole and unfinished, or delete some.

    A deleted store is packed again when it is next needed. Where its model is gone or has other
    weights now, it is the only copy, and is deleted only if you confirm it.
    """
    root = catalog.root_of(store_dir)
    catalog.finish_deletions(root)
    entries, unfinished = catalog.entries(root), catalog.unfinished(root)
    listed: list[_AnyStore] = [*entries, *unfinished]
    names = [_as_listed(name, listed, root) for name in to_delete]
    whole, begun = _named(entries, names), _named(unfinished, names)
    if not yes:
        _confirm_deletion(root, whole)
    for one in begun:
        catalog.delete_unfinished(root, one)
    for entry in whole:
        catalog.delete(root, entry.name)
    deleted = {e.name: e.size_bytes for e in whole} | {e.name: e.size_bytes for e in begun}
    kept = [entry for entry in entries if entry not in whole]
    unfinished = [one for one in unfinished if one not in begun]
    reasons = {entry: _why_only_copy(root / entry.name) for entry in kept}

    if as_json:
        output.print_json(
            {
                "folder": str(root),
                "stores": [asdict(entry) | {"only_copy": bool(reasons[entry])} for entry in kept],
                "unfinished": [{"name": one.name} | asdict(one) for one in unfinished],
                "deleted": list(deleted),
            }
        )
        return
    for name, size_bytes in deleted.items():
        output.print_line(f"Deleted {name} ({format_size(size_bytes)}).")
    listed = [*kept, *unfinished]
    if listed:
        unknown = "(cannot be opened)"
        rows = ((e.name, e.model or unknown, format_size(e.size_bytes)) for e in listed)
        output.print_table(rows, ["store", "model", "size"])
    for one in unfinished:
        output.print_line(f"{one.name} is {one.share_done:.0%} packed, and resumes when next used.")
    for entry, reason in reasons.items():
        if reason:
            output.print_line(f"{entry.name} is the only copy here: {reason}.")
    output.print_line(f"{format_size(sum(e.size_bytes for e in listed))} of stores in {root}")
