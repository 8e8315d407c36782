"""Results on standard output: tables for people, or one JSON object."""

import json
from collections.abc import Iterable, Sequence

import click

from pinfer_tune.engine.params import Params
from pinfer_tune.measure.speed import Measured
from pinfer_tune.model.store import Conversion
from pinfer_tune.progress import printable
from pinfer_tune.sparsity.layers import SelectorLayer
from pinfer_tune.units import format_size


def print_json(content: object) -> None:
    click.echo(json.dumps(content, indent=2))


def print_line(text: str) -> None:
    click.echo(printable(text))


def print_table(rows: Iterable[Sequence[object]], headers: Sequence[str] = ()) -> None:
    from tabulate import tabulate

    cells = [[printable(str(cell)) for cell in row] for row in rows]
    click.echo(tabulate(cells, headers, "simple" if headers else "plain", disable_numparse=True))


def knob_rows(params: Params) -> dict[str, str]:
    """A knob that has no effect beside the others shows as a dash."""
    rows = {name: str(value) for name, value in params.model_dump().items()}
    rows["cache_size"] = format_size(params.cache_size)
    rows["prefetch_quota"] = (
        format_size(params.prefetch_quota) if params.prefetch_quota else "no limit"
    )
    rows["merge_size"] = format_size(params.merge_size)
    for name in ("sparsity", "routing_slack"):
        values = getattr(params, name)
        varied = len(set(values)) > 1
        rows[name] = f"{min(values):g} to {max(values):g}" if varied else f"{sum(values[:1]):g}"
    rows["force_full_precision_layers"] = ", ".join(map(str, params.force_full_precision_layers))
    pinned = params.hot_neuron_threshold == 1
    for name, idle in (
        ("prefetch_quota", pinned or not params.prefetch_depth),
        ("cache_policy", pinned),
        ("cache_window_size", pinned or params.cache_policy == "lru"),
        ("io_depth", pinned),
        ("merge_size", pinned),
        ("sparsity", not any(params.sparsity)),
        ("mean_stand_in", not any(params.sparsity)),
        ("routing_slack", not any(params.routing_slack)),
        ("force_full_precision_layers", not params.force_full_precision_layers),
    ):
        if idle:
            rows[name] = "-"
    return rows


def measured_rows(measured: Measured, label: str | None) -> dict[str, str]:
    rows = {
        f"tokens/s ({label})" if label else "tokens/s": f"{measured.tokens_per_s:.2f}",
        "peak memory": format_size(measured.peak_rss_bytes),
        "hit rate": f"{measured.hit_rate:.1%}",
        "read per token": format_size(measured.read_bytes_per_token),
    }
    for name, value, form in (
        ("KL divergence", measured.kl, ".2g"),
        ("top-1 agreement", measured.top1_agreement, ".1%"),
        ("perplexity change", measured.perplexity_change, "+.2%"),
        ("relative error", measured.error, ".2g"),
    ):
        if value is not None:
            rows[name] = format(value, form)
    return rows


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
