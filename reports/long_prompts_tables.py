"""Turns the runs in long_prompts.json into the tables of long_prompts.md."""

from collections.abc import Iterator

from tables import Row, Run, column, judged, mean, shown, table

from pinfer_tune.measure.paired import Ratio, geometric_mean, paired_ratio
from pinfer_tune.system.units import GIB, MIB, format_size

_PROMPT = "prefill_tokens_per_s"
_LAYOUTS = {"in_place": "in place", "packed": "packed"}
_TARGET = ("Case", "Target", "Result", "Verdict")


def _over(found: Run, side: str, other: str, key: str = "tokens_per_s") -> Ratio:
    return paired_ratio(column(found["runs"][side], key), column(found["runs"][other], key))


def _speed(found: Run, side: str, key: str = "tokens_per_s") -> str:
    return f"{geometric_mean(column(found['runs'][side], key)):.1f}"


def _rounds(found: Run) -> str:
    return str(len(next(iter(found["runs"].values()))))


def _with_faster_peer(found: Run, *keys: str) -> Run:
    """The peer ran with several settings. For each of these speeds, its fastest counts."""
    sides = [runs for name, runs in found["runs"].items() if name.startswith("peer")]
    peer: list[Run] = []
    for key in keys:
        best = max(sides, key=lambda runs: geometric_mean(column(runs, key)))
        peer = [kept | {key: run[key]} for kept, run in zip(peer or best, best, strict=True)]
    return found | {"runs": found["runs"] | {"peer": peer}}


def _in_memory(cases: list[Run]) -> Iterator[str]:
    yield "## In memory, against ik_llama.cpp"
    cases = [_with_faster_peer(one, "tokens_per_s", _PROMPT) for one in cases]
    rows = (
        (
            *(str(one[key]) for key in ("name", "prompt_tokens", "context")),
            one["device"]["isa"],
            *(_speed(one, side, _PROMPT) for side in ("ours", "peer")),
            *(_speed(one, side) for side in ("ours", "peer", "limit")),
            f"{one['logit_correlation']:.3f}",
            _rounds(one),
        )
        for one in cases
    )
    speeds = ("Prompt: ours", "ik", "Decode: ours", "ik", "Memory's limit")
    yield table(rows, "Model", "Prompt", "Context", "Kernels", *speeds, "Agreement", "Rounds")
    yield table(
        (
            judged(
                f"{one['name']}: {what} of {one['prompt_tokens']}, on {one['device']['isa']}",
                *(_over(one, "ours", "peer", key), target, "x"),
            )
            for what, key, target in (
                ("a prompt", _PROMPT, 1.1),
                ("decoding after a prompt", "tokens_per_s", 1.4),
            )
            for one in cases
        ),
        *_TARGET,
    )
    yield (
        f"ik_llama.cpp is at {cases[0]['peer']}. *Agreement* is the correlation of its last logits "
        "with ours."
    )


def _streamed_prompt(cases: list[Run]) -> Iterator[str]:
    yield "## A prompt, streamed"
    for one in cases:
        read = max(column(one["runs"]["ours"], "prompt_read_bytes"))
        factor, peak = (
            read / one["expert_bytes"],
            max(column(one["runs"]["ours"], "resident_bytes")),
        )
        yield (
            f"{one['name']} in {format_size(one['memory_bytes'])}, with a context of "
            f"{one['context']} and a prompt of {one['prompt_tokens']}, over {_rounds(one)} rounds: "
            f"{_speed(one, 'ours', _PROMPT)} tokens/s, against "
            f"{_speed(one, 'compute', _PROMPT)} in memory and {_speed(one, 'released', _PROMPT)} "
            f"for the first release's default config. The peak is {peak / MIB:,.0f} MiB."
        )
        verdict = "met" if factor <= 1.1 else "**missed**"
        over = {side: _over(one, "ours", side, _PROMPT) for side in ("compute", "released")}
        bytes_read = f"{factor:.2f}x ({read / GIB:.1f} GiB)"
        rows = [
            ("Bytes read, over the experts' size", "1.1x or less", bytes_read, verdict),
            judged("Speed, over its compute alone", over["compute"], 0.85, "%"),
            judged("Speed, over the first release", over["released"], 3, "x"),
        ]
        yield table(rows, *_TARGET)


def _context_rows(one: Run) -> Iterator[Row]:
    short = next(iter(one["full"]))
    for name, full in one["full"].items():
        if "refused" in full:
            yield *name.split(), f"**Refused**: {full['refused'].rpartition(': ')[2]}", *[""] * 6
            continue
        yield (
            *name.split(),
            _speed(one, name),
            "-" if name == short else shown(_over(one, name, short)),
            f"{mean(one['runs'][name], 'hit_rate'):.0%}",
            *(f"{full[key]:.1f}" for key in (_PROMPT, "tokens_per_s")),
            f"{full['largest_bytes'] / MIB:.0f}",
            f"{full['kl']:.3f}",
        )


def _context(cases: list[Run]) -> Iterator[str]:
    yield "## A long context"
    for one in cases:
        yield (
            f"{one['name']} in {format_size(one['memory_bytes'])}, over {_rounds(one)} rounds. The "
            f"target is 0.9x for the first {one['tokens']} tokens. The full context is one run."
        )
        first = ("First tokens/s", "Over the shortest", "Hits")
        full = ("Full: prompt", "Decode", "Peak (MiB)", "KL")
        yield table(_context_rows(one), "Context", "KV type", *first, *full)


def _quality_budget(cases: list[Run]) -> Iterator[str]:
    yield "## Streaming within a quality budget"
    for one in cases:
        sides = ", and ".join(
            f"{_speed(one, side)} {said}, at a KL of {one['kl'][side]:.3f}"
            for side, said in _LAYOUTS.items()
        )
        yield (
            f"{one['name']} in {format_size(one['memory_bytes'])}, tuned for a KL of "
            f"{one['max_kl']:g}, with a context of 512 and no prompt, over {_rounds(one)} rounds. "
            f"Tokens/s on held-out text: {sides}. In memory and lossless, we make "
            f"{_speed(one, 'compute')}, and the llama.cpp fork below makes {_speed(one, 'peer')}."
        )
        others = (("compute", "ours in memory", 0.75), ("peer", "llama.cpp in memory", 1))
        yield table(
            (
                judged(f"{said.capitalize()}, over {what}", _over(one, side, other), target, "x")
                for other, what, target in others
                for side, said in _LAYOUTS.items()
            ),
            *_TARGET,
        )


def _streamed_decode(cases: list[Run]) -> Iterator[str]:
    yield "## Decoding, against a llama.cpp that streams experts"
    cases = [_with_faster_peer(one, "tokens_per_s") for one in cases]
    yield f"The context is 512, with no prompt. The fork is at {cases[0]['peer']}."
    sides = {side: f"Ours, {said}" for side, said in _LAYOUTS.items()} | {"peer": "The fork"}
    rows = (
        (
            one["name"],
            said + ", tuned" * bool(side != "peer" and one["tuning_s"]),
            _speed(one, side),
            f"{mean(one['runs'][side], 'read_bytes_per_token') / MIB:.0f}",
            f"{max(column(one['runs'][side], 'resident_bytes')) / MIB:,.0f}",
            _rounds(one),
        )
        for one in cases
        for side, said in sides.items()
    )
    yield table(rows, "Model", "Engine", "Tokens/s", "MiB read a token", "MiB resident", "Rounds")
    yield table(
        (
            judged(f"{one['name']}, {said}", _over(one, side, "peer"), 2.2, "x")
            for one in cases
            for side, said in _LAYOUTS.items()
        ),
        *_TARGET,
    )


def _cache(cases: list[Run]) -> Iterator[str]:
    yield "## The room for a better cache"
    for one in cases:
        yield f"Simulated hit rates, on {one['name']}'s routes for {one['prompt_tokens']} tokens."
        rows = ((name, *(f"{x:.1%}" for x in rates)) for name, rates in one["hit_rates"].items())
        yield table(rows, "Rule", *(f"{share:.0%} cached" for share in one["shares"]))


_SECTIONS = {
    "in-memory": _in_memory,
    "streamed-prompt": _streamed_prompt,
    "context": _context,
    "quality-budget": _quality_budget,
    "streamed-decode": _streamed_decode,
    "cache": _cache,
}


def render(results: Run) -> str:
    every = [one for cases in results.values() for one in cases.values()]
    devices = sorted({f"{x['device']['cpu']}, {x['device']['cores']} cores" for x in every})
    parts = [
        "# Long prompts and long contexts",
        f"Written by `long_prompts.py` on {max(one['date'] for one in every)}, on a virtual "
        f"machine ({'; '.join(devices)}) whose host probably caches the disk. All weights are "
        "Q4_0, speeds are in tokens/s, and ratios have 95% intervals. See "
        "[the method](../docs/benchmarks.md#long-prompts).",
    ]
    for case, section in _SECTIONS.items():
        parts += section([*results[case].values()]) if case in results else ()
    return "\n\n".join(parts)
