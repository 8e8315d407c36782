"""A result in words and table cells, the same in the terminal and in the report."""

import shlex
from collections.abc import Callable
from pathlib import Path

from pinfer_tune.engine.knobs import KNOBS, Params
from pinfer_tune.engine.memory import MemoryPlan
from pinfer_tune.measure.paired import Ratio
from pinfer_tune.measure.speed import LEAST_TOKENS_FOR_P99, Speed
from pinfer_tune.results.tuned import AnyTuned, RuntimeTuned, Setting, Tuned
from pinfer_tune.store.store import Conversion
from pinfer_tune.system.units import format_figure, format_size

_SPEED_UPS = {
    "p99": "Speed-up of the p99 latency",
    "ttft": "Speed-up of the first token",
    "latency": "Speed-up of a whole request",
    "throughput": "Speed-up of all clients together",
}
_FIGURES: tuple[tuple[str, str, Callable[[float], str]], ...] = (
    ("hit rate", "hit_rate", "{:.1%}".format),
    ("read per token", "read_bytes_per_token", format_size),
    ("accelerator's share", "accelerator_share", "{:.1%}".format),
    ("token latency, p99 (s)", "latency_p99_s", format_figure),
    ("time to first token (s)", "time_to_first_token_s", format_figure),
    ("whole request (s)", "request_latency_s", format_figure),
    ("tokens/s of all clients, with prompts", "total_tokens_per_s", format_figure),
    ("KL divergence from skipping", "kl", "{:.2g}".format),
    ("top-1 agreement after skipping", "top1_agreement", "{:.1%}".format),
    ("perplexity change from skipping", "perplexity_change", "{:+.2%}".format),
    ("relative error from skipping", "error", "{:.2g}".format),
)
_SOURCE_FIGURES = (
    ("KL divergence from the model's file", "source_kl", ".2g"),
    ("top-1 agreement with the model's file", "source_top1_agreement", ".1%"),
    ("relative error from the replay's file", "source_error", ".2g"),
)


def source_rows(measured: Speed, conversion: Conversion | None) -> dict[str, str]:
    """What packing lost. These come first, since a loss of 0 from skipping says nothing of it."""
    found = measured.model_dump()
    rows = {
        name: format(value, form)
        for name, key, form in _SOURCE_FIGURES
        if (value := found.get(key)) is not None
    }
    if not rows and conversion and conversion.notable and found.get("error") is None:
        return {_SOURCE_FIGURES[0][0]: "not measured"}
    return rows


def knob_rows(params: Params | Setting) -> dict[str, str]:
    """A knob without effect shows as a dash. An accelerator's knobs are shown only with one."""
    if isinstance(params, Setting):
        return {name: str(value) or "unset" for name, value in params.root.items()}
    return {
        name: knob.format(getattr(params, name)) if knob.matters(params) else "-"
        for name, knob in KNOBS.items()
        if params.accelerator or knob.group != "accelerator"
    }


def measured_rows(measured: Speed, label: str | None) -> dict[str, str]:
    found = measured.model_dump()
    if found.get("tokens", LEAST_TOKENS_FOR_P99) < LEAST_TOKENS_FOR_P99:
        found["latency_p99_s"] = None  # version 1 of tuned.json has one for any sample
    rows = {
        f"tokens/s ({label})" if label else "tokens/s": f"{measured.tokens_per_s:.2f}",
        "peak memory": format_size(measured.peak_rss_bytes),
    }
    for name, key, show in _FIGURES:
        if (value := found.get(key)) is not None:
            rows[name] = show(value)
    return rows | {name: f"{value:.5g}" for name, value in found.get("figures", {}).items()}


def is_default(tuned: AnyTuned) -> bool:
    return tuned.params == tuned.default.params


def comparison_table(tuned: AnyTuned) -> tuple[list[list[str]], list[str]]:
    """Its rows and headers. A default that was kept has one column. No row is all dashes."""
    rows, headers = comparison_rows(tuned), ["", "default", "tuned"]
    if is_default(tuned):  # only the tuned side's figures include its quality
        rows, headers = [[name, value] for name, _, value in rows], headers[:2]
    return [row for row in rows if set(row[1:]) != {"-"}], headers


def comparison_rows(tuned: AnyTuned) -> list[list[str]]:
    """A name, the default's value, and the tuned one."""
    conversion = None if isinstance(tuned, RuntimeTuned) else tuned.store.conversion
    default, best = (
        source_rows(measured, conversion) | knob_rows(params) | measured_rows(measured, tuned.label)
        for params, measured in (
            (tuned.default.params, tuned.default),
            (tuned.params, tuned.measured),
        )
    )
    return [[name, default.get(name, "-"), value] for name, value in best.items()]


def memory_parts(plan: MemoryPlan) -> dict[str, int]:
    return {
        "Python and tokenizer": plan.process_bytes,
        "attention, head, selector": plan.weights_bytes,
        "KV cache": plan.kv_cache_bytes,
        "scratch": plan.scratch_bytes,
        "hot set": plan.hot_bytes,
        "cache": plan.cache_bytes,
    } | ({"accelerator's driver": plan.accelerator_bytes} if plan.accelerator_bytes else {})


def _interval(ratio: Ratio) -> str:
    interval = f"95% interval {ratio.low:.2f} to {ratio.high:.2f}"
    return f"{ratio.ratio:.2f}x ({interval}, {ratio.pairs} fresh pairs)"


def verdict(tuned: AnyTuned) -> str:
    search, label = tuned.search, f" ({tuned.label})" if tuned.label else ""
    if search.interrupted:
        return "The search was interrupted: this is the best single run, and no gain is claimed."
    if (over := search.over_min_speed) and (goal := search.min_tokens_per_s):
        least = format_size(tuned.budget.memory_bytes or 0)
        return (
            f"{least} is the least memory that was shown to reach "
            f"{goal:g} tokens/s{label}: it makes {goal * over.ratio:.1f} (95% interval "
            f"{goal * over.low:.1f} to {goal * over.high:.1f}, {over.pairs} fresh runs). "
            f"The default makes {tuned.default.tokens_per_s:.1f} "
            f"in {format_size(tuned.default.peak_rss_bytes)}."
        )
    if search.min_tokens_per_s:
        return f"No config was shown to reach {search.min_tokens_per_s:g} tokens/s{label}."
    if not is_default(tuned):
        what = _SPEED_UPS.get(search.objective, "Speed-up")
        return f"{what} over the default{label}: {_interval(tuned.speedup)}."
    if search.unproven:
        rival = f"the best rival{label} made {_interval(search.unproven)}"
        return f"No proven gain, so the default is kept; {rival}."
    if not search.confirmed:
        return "The default is kept: the search ended before it could confirm another config."
    return "The default is kept: no other config was left to race it."


def evidence(tuned: AnyTuned) -> str | None:
    search = tuned.search
    if not search.timed_tokens or search.interrupted:
        return None
    configs = f"{search.configs} config{'s' * (search.configs != 1)}"
    return f"The search measured {configs}, and the speed rests on {search.timed_tokens} tokens."


def best_at_hand(tuned: Tuned) -> str:
    """What the loss of the weights is measured against."""
    first = tuned.precisions[0] if tuned.precisions else None
    return first.quant if first and first.source_kl == 0 else "the model's file"


def source_sentence(tuned: AnyTuned) -> str | None:
    """None where the weights are unchanged, or their loss is not known."""
    if isinstance(tuned, RuntimeTuned):
        return None
    measured, quant = tuned.measured, tuned.store.quant
    packed = "As packed" if quant == "own" else f"At {quant}"
    for chosen in (one for one in tuned.precisions if one.outcome == "chosen"):
        packed = f"At {chosen.quant}"
    if measured.source_error:
        return (
            f"{packed}, the relative error from the replay's file is {measured.source_error:.2g}."
        )
    if not measured.source_kl:
        return None
    same = measured.source_top1_agreement or 0
    return (
        f"{packed}, the KL divergence from {best_at_hand(tuned)} is {measured.source_kl:.2g}, "
        f"and the likeliest token is the same at {same:.0%} of positions."
    )


def deploy_command(tuned: AnyTuned, out: Path, *, serve: bool = False) -> str:
    if isinstance(tuned, RuntimeTuned):
        return str(tuned.runtime.launch)
    name = str(out)
    folder = shlex.quote(f"./{name}" if name.startswith("-") else name)
    if "FFN-only" in (tuned.label or ""):
        return f"pinfer-tune bench {folder}"
    if serve:
        return f"pinfer-tune serve {folder}"
    return f'pinfer-tune generate {folder} "Once upon a time"'
