"""Results on standard output: tables for people, or one JSON object."""

import json
import sys
from collections.abc import Iterable, Sequence

import click

from pinfer_tune.engine.knobs import Params
from pinfer_tune.measure.speed import Measured
from pinfer_tune.sparsity.layers import SelectorLayer
from pinfer_tune.store.store import Conversion
from pinfer_tune.system.progress import printable
from pinfer_tune.system.units import format_size


def print_json(content: object) -> None:
    click.echo(json.dumps(content, indent=2))


def print_line(text: str) -> None:
    click.echo(printable(text))


def print_table(rows: Iterable[Sequence[object]], headers: Sequence[str] = ()) -> None:
    from tabulate import tabulate

    cells = [[printable(str(cell)) for cell in row] for row in rows]
    click.echo(tabulate(cells, headers, "simple" if headers else "plain", disable_numparse=True))


def print_selector(params: Params, layers: Sequence[SelectorLayer]) -> None:
    if not any(layer.sparsity for layer in layers):
        return
    rows = (
        [index, f"{layer.sparsity:.0%}", format_size(layer.size_bytes)]
        + [f"{share:.1%}" for share in (layer.recall, layer.precision, layer.touched)]
        for index, layer in enumerate(layers)
    )
    click.echo()
    print_line(f"The selector {params.selector}, on calibration tokens that it was not fitted on:")
    print_table(rows, ["layer", "skipped", "predictor", "recall", "precision", "FFN bytes touched"])


def print_conversion(conversion: Conversion | None) -> None:
    if conversion and conversion.notable:
        print_line(conversion.sentence)


def print_io_caveat(measured: Measured) -> None:
    if not measured.direct_io:
        print_line(
            "The store's file system refuses direct reads, so pages were dropped after each."
        )
    if measured.read_bytes_per_token and measured.kernel_read_bytes_per_token == 0:
        print_line(
            "The kernel counted no reads from storage: the store may be on a disk in memory."
        )


# A model's text must not steer the terminal.
_CONTROLS = dict.fromkeys({*range(32), *range(127, 160)} - {ord("\n"), ord("\t")})


def print_piece(text: str, *, dim: bool = False) -> None:
    """A part of a model's text, at once."""
    if sys.stdout.isatty():
        text = text.translate(_CONTROLS)
        text = click.style(text, dim=True) if dim else text
    sys.stdout.write(text)
    sys.stdout.flush()
