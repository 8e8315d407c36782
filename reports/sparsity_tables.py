"""Turns the runs in sparsity.json into the tables of sparsity.md."""

from collections.abc import Iterator

from tables import Row, Run, column, faster_peer, judged, mean, shown, table

from pinfer_tune.measure.paired import Ratio, geometric_mean, paired_ratio
from pinfer_tune.system.units import MIB

SIDES = {
    "gguf": {"ours": "pinfer-tune", "peer": "llama.cpp", "peer_flash": "with flash attention"},
    "routing": {
        "lossy": "tuned with `--max-kl 0.02`",
        "same_knobs": "the same knobs, lossless",
        "lossless": "tuned with `--max-kl 0`",
    },
    "silu": {
        "sparse": "neuron records, skipping",
        "neurons": "neuron records, dense",
        "dense": "tile records, dense",
    },
    "synthetic": {
        "sparse": "tuned with `--max-error 0.05`",
        "exact": "tuned lossless, skipping exact zeros",
        "dense": "tuned dense, on tile records",
    },
}
CASES = {
    "gguf": "granite Q4_K_M, in memory",
    "routing": "granite Q4_0, in 512 MiB",
    "silu": "SmolLM2-1.7B Q4_0, in memory",
}


def over(case: Run, first: str, second: str) -> Ratio:
    return paired_ratio(column(case["runs"][first]), column(case["runs"][second]))


def exact(case: str, value: float, target: float, form: str, *, at_most: bool = False) -> Row:
    """For a figure that repeats exactly."""
    met = value <= target if at_most else value >= target
    goal = f"{target:{form}} or {'less' if at_most else 'more'}"
    return case, goal, f"{value:{form}}", "met" if met else "**missed**"


def targets(results: Run) -> Iterator[Row]:
    gguf, routing, silu, t5 = (results[name] for name in ("gguf", "routing", "silu", "t5"))
    for key, what in (("ids", "token ids"), ("greedy", "greedy tokens at f16")):
        same, count = gguf[key]
        result = f"all {count:,} equal" if same else "they differ"
        yield f"granite's GGUF: {what}", "its source's", result, "met" if same else "**missed**"
    sides = gguf["runs"]["ours"], faster_peer(gguf["runs"], "tokens_per_s")
    yield judged(f"{CASES['gguf']}, over llama.cpp", paired_ratio(*map(column, sides)), 0.9, "x")

    for side, what in (("lossless", "tuned lossless"), ("same_knobs", "the same knobs, lossless")):
        lossy, other = (mean(routing["runs"][s], "read_bytes_per_token") for s in ("lossy", side))
        yield exact(f"{CASES['routing']}: fewer bytes than {what}", 1 - lossy / other, 0.3, ".1%")
        yield judged(
            f"{CASES['routing']}: speed over {what}", over(routing, "lossy", side), 1.1, "x"
        )
    yield judged(f"{CASES['silu']}: skipping over dense", over(silu, "sparse", "dense"), 1.08, "x")
    for name in ("routing", "silu"):
        kl = results[name]["quality"]["code"]["kl"]
        yield exact(f"{CASES[name]}: KL on code, set on prose", kl, 0.04, ".3f", at_most=True)

    yield exact("t5-small (FFN-only): recall, in the worst layer", t5["least_recall"], 0.95, ".3f")
    yield exact("t5-small (FFN-only): error", t5["error"], 0.05, ".3f", at_most=True)
    yield exact("t5-small (FFN-only): bytes touched", t5["touched"], 0.4, ".1%", at_most=True)
    for (name, case), target in zip(results["synthetic"].items(), (3.5, 5), strict=True):
        label = f"7B layers (synthetic, FFN-only), {name}, over dense"
        yield judged(label, over(case, "sparse", "dense"), target, "x")


def speeds(results: Run) -> Iterator[Row]:
    cases = [(CASES[name], SIDES[name], results[name]) for name in CASES]
    for name, case in results["synthetic"].items():
        cases.append((f"7B layers (synthetic, FFN-only), {name}", SIDES["synthetic"], case))
    for label, sides, case in cases:
        for index, (side, what) in enumerate(sides.items()):
            runs = case["runs"][side]
            yield (
                "" if index else label,
                what,
                f"{geometric_mean(column(runs)):.1f}",
                f"{mean(runs, 'read_bytes_per_token') / MIB:.1f}",
                shown(over(case, next(iter(sides)), side)) if index else "",
            )


def qualities(results: Run) -> Iterator[Row]:
    for name in ("routing", "silu"):
        for text, found in results[name]["quality"].items():
            agreement, change = found["top1_agreement"], found["perplexity_change"]
            yield CASES[name], text, f"{found['kl']:.4f}", f"{agreement:.1%}", f"{change:+.1%}"


def predictors(results: Run) -> Iterator[Row]:
    synthetic = {f"7B layers (synthetic), {n}": case for n, case in results["synthetic"].items()}
    for name, case in ({"t5-small's encoder": results["t5"]} | synthetic).items():
        shares = (f"{case[key]:.1%}" for key in ("activity", "least_recall", "touched"))
        yield name, f"`{case['selector']}`", *shares, f"{case['error']:.3f}"


def render(results: Run) -> str:
    device, silu = results["device"], results["silu"]
    levels = silu["params"]["sparsity"]
    sections = (
        "# Sparsity and GGUF",
        f"Written by `reports/sparsity.py` on {results['date']}, on {device['cores']} cores of an "
        f"{device['cpu']} ({device['isa']}). [The method](../docs/benchmarks.md#sparsity-and-gguf) "
        "says how to read them. Brackets hold 95% intervals.",
        "## Targets",
        table(targets(results), "Case", "Target", "Result", "Verdict"),
        "## Speeds",
        table(speeds(results), "Case", "Config", "Tokens/s", "MiB read a token", "First over this"),
        f"On SmolLM2-1.7B, `{silu['params']['selector']}` skips {sum(levels) / len(levels):.0%} of "
        f"the neurons. The tuner chose `{silu['chosen']}`. It said: {' '.join(silu['notes'])}",
        "## Quality, with a budget of 0.02 spent on prose",
        table(qualities(results), "Case", "Text", "KL", "Top-1 agreement", "Perplexity change"),
        "## Predictors, on held-out inputs",
        table(
            predictors(results), "Replay", "Selector", "Firing", "Least recall", "Touched", "Error"
        ),
    )
    return "\n\n".join(sections) + "\n"
