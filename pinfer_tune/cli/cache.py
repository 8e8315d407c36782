"""`pinfer-tune cache`"""

from dataclasses import asdict
from pathlib import Path

import click

from pinfer_tune.cli import output
from pinfer_tune.cli.options import json_option, store_dir_option
from pinfer_tune.errors import InputError
from pinfer_tune.model import catalog
from pinfer_tune.units import format_size


def _matching(entries: list[catalog.Entry], name: str, root: Path) -> list[catalog.Entry]:
    names = (name, str(Path(name).resolve()) if name else None)
    found = [e for e in entries if name in ("all", e.name) or (e.model and e.model in names)]
    if not found and name != "all":
        raise InputError(
            f"{root} has no store or model named {name!r}; `pinfer-tune cache` lists them"
        )
    return found


@click.command()
@click.option(
    "--delete",
    "doomed",
    multiple=True,
    metavar="NAME",
    help="Delete a store, a model's stores, or `all`. Repeats.",
)
@store_dir_option
@json_option
def cache(doomed: tuple[str, ...], store_dir: Path | None, as_json: bool) -> None:
    """List the packed stores, or delete some.

    A deleted store is packed again when it is next needed.
    """
    root = catalog.root_of(store_dir)
    entries = catalog.entries(root)
    deleted = list(
        dict.fromkeys(entry for name in doomed for entry in _matching(entries, name, root))
    )
    for entry in deleted:
        catalog.delete(root, entry.name)
    kept = [entry for entry in entries if entry not in deleted]

    if as_json:
        stores = [asdict(entry) for entry in kept]
        output.print_json(
            {"folder": str(root), "stores": stores, "deleted": [e.name for e in deleted]}
        )
        return
    for entry in deleted:
        output.print_line(f"Deleted {entry.name} ({format_size(entry.size_bytes)}).")
    if kept:
        rows = ((e.name, e.model or "(cannot be opened)", format_size(e.size_bytes)) for e in kept)
        output.print_table(rows, ["store", "model", "size"])
    output.print_line(f"{format_size(sum(e.size_bytes for e in kept))} of stores in {root}")
