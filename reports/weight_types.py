"""Measures GGUFs of several weight types against llama.cpp, and writes weight_types.md.

docs/benchmarks.md has the command and the method. Leave the machine idle while it runs.
"""

import argparse
from collections import Counter
from collections.abc import Iterator
from datetime import date
from pathlib import Path

import gguf
import numpy as np
from compare import LOG, Peer, Run
from families import SPARE_BYTES, TEXT_BYTES, empty_cache
from families_speed import Effort, in_memory, measure_speed
from tables import Row, column, judged, mean, table

from pinfer_tune import InputError
from pinfer_tune.engine.assembly import EngineSpec, open_engine
from pinfer_tune.measure.device import this_device
from pinfer_tune.measure.paired import geometric_mean, paired_ratio
from pinfer_tune.measure.quality import kl_divergence, outputs
from pinfer_tune.system import native
from pinfer_tune.system.atomic import atomic_file
from pinfer_tune.system.errors import RunError
from pinfer_tune.system.files import read_text

PROMPT_TOKENS = 16  # before the timed tokens
# llama.cpp's runs whose logits are compared: its settings, and whether the file is first made f16.
PEER_RUNS = {
    "peer": {"repack": True, "flash_attention": False, "batch": 512, "as_f16": False},
    "other": {"repack": False, "flash_attention": True, "batch": 7, "as_f16": False},
    "f16": {"repack": False, "flash_attention": False, "batch": 512, "as_f16": True},
}
COMPARED = (("peer", "ours"), ("peer", "other"), ("f16", "ours"), ("f16", "peer"))

Results = dict[str, Run]  # by file


def _save_our_logits(spec: EngineSpec, tokens: list[int], path: Path) -> None:
    np.save(path, [one.ravel().copy() for one in outputs(open_engine(spec), tokens, "decode")])


def measure_divergence(
    peer: Peer, spec: EngineSpec, tokens: list[int], folder: Path
) -> list[float]:
    """The mean KL of each of the COMPARED pairs."""
    paths = {name: folder / f"{name}.npy" for name in ("ours", *PEER_RUNS)}
    _save_our_logits(spec, tokens, paths["ours"])
    for name, settings in PEER_RUNS.items():
        job = {"tokens": tokens, "context": len(tokens), "rule": None}
        peer.call(job | settings | {"logits_file": str(paths[name])})
    logits = {name: np.load(path) for name, path in paths.items()}
    return [float(np.mean(list(map(kl_divergence, logits[a], logits[b])))) for a, b in COMPARED]


def measure_file(path: Path, text: str, options: argparse.Namespace, folder: Path) -> Run:
    peer, memory_bytes = Peer(options.peer_python, path), path.stat().st_size + SPARE_BYTES
    deployed = in_memory(path, memory_bytes)
    store = deployed.prepared.store
    experts = sum(layout.experts for layout in store.packing.layouts)
    routed = any(ffn.top_k for ffn in store.architecture.ffns)
    names = [f".ffn_{part}{'_exps' * routed}.weight" for part in ("gate", "up", "gate_up", "down")]
    tensors = [one for one in gguf.GGUFReader(path).tensors if one.name.endswith(tuple(names))]
    tokens = store.load_tokenizer().encode(text)[: options.kl_tokens]
    LOG.note("Comparing logits.")
    result = {
        "types": Counter(tensor.tensor_type.name for tensor in tensors),
        "our_bytes": store.packing.record_bytes / experts,
        "file_bytes": sum(int(tensor.n_bytes) for tensor in tensors) / experts,
        "kl_tokens": len(tokens),
        "kl": measure_divergence(peer, deployed.spec, tokens, folder),
    }
    effort = Effort(options.rounds, 1, options.tokens, PROMPT_TOKENS)
    return result | measure_speed(peer, text, memory_bytes, effort)


def size_rows(results: Results) -> Iterator[Row]:
    for name, result in results.items():
        types = ", ".join(f"{count} {kind}" for kind, count in result["types"].most_common())
        ours, file = result["our_bytes"], result["file_bytes"]
        yield name, types, f"{ours:,.0f}", f"{file:,.0f}", "met" if ours <= file else "**missed**"


def speed_rows(results: Results) -> Iterator[Row]:
    for name, result in results.items():
        peers = dict(result["runs"])
        ours = peers.pop("ours")
        best = max(peers, key=lambda label: geometric_mean(column(peers[label])))
        ratio = paired_ratio(column(ours), column(peers[best]))
        sides = (f"{mean(runs):.1f}" for runs in (ours, peers[best]))
        yield name, *sides, best, *judged("", ratio, 1, "x")[1:]


def render(results: Results, options: argparse.Namespace) -> str:
    first, device = next(iter(results.values())), this_device()
    divergences = ((name, *(f"{kl:.4f}" for kl in one["kl"])) for name, one in results.items())
    parts = (
        "# Weight types",
        f"Written by `reports/weight_types.py` on {date.today()}. {device.cpu}, {device.cores} "
        f"cores, {native.isa()} kernels. The peer is {first['trial'][0]['build'].strip(' |')}.",
        "## Bytes of an expert",
        "The mean over all layers, in our records and in the file.",
        table(size_rows(results), "File", "Expert tensors", "Ours", "The file's", "No more"),
        "## KL divergence",
        f"The mean in nats over the first {first['kl_tokens']} tokens of `{options.text.name}`. "
        "Both engines round activations to 8 bits, in different ways, and that can change a route. "
        "Two yardsticks show what rounding alone does. One is llama.cpp against itself, with "
        "another batch size, no repacking and flash attention. The other is the same file "
        "converted to f16 and run by llama.cpp, where no activation is rounded to 8 bits.",
        table(
            divergences, "File", "Ours from llama.cpp", "llama.cpp from itself",
            "Ours from f16", "llama.cpp from f16",
        ),
        "## Decoding in memory",
        f"Tokens a second, over {options.tokens} tokens in each of {options.rounds} interleaved "
        "rounds of fresh processes, with the ratio's 95% interval. llama.cpp has the fastest of "
        "its four settings.",
        table(speed_rows(results), "File", "Ours", "llama.cpp", "With", "Goal", "Ratio", "Verdict"),
    )  # fmt: skip
    return "\n\n".join(parts) + "\n"


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="GGUF")
    parser.add_argument("--dir", type=Path, required=True, help="has room for a file at f16")
    parser.add_argument("--peer-python", required=True, help="a Python that has llama-cpp-python")
    parser.add_argument("--text", type=Path, required=True, help="real text")
    parser.add_argument("--rounds", type=int, default=5, help="processes of each engine")
    parser.add_argument("--tokens", type=int, default=64, help="decoded in each round")
    parser.add_argument("--kl-tokens", type=int, default=256)
    parser.add_argument("--out", type=Path, default=Path(__file__).parent)
    options = parser.parse_args()
    if options.rounds < 2:
        parser.error("an interval needs at least two rounds")
    for folder in (options.dir, options.out):
        if not folder.is_dir():
            parser.error(f"{folder} is not a folder")
    for path in options.files:
        if not path.is_file():
            parser.error(f"{path} is not a file")
    return options


def main() -> None:
    options, results = parse_options(), Results()
    try:
        text = read_text(options.text, first_bytes=TEXT_BYTES)
        for path in options.files:
            LOG.note(f"== {path.name}")
            with empty_cache(options.dir) as folder:
                results[path.name] = measure_file(path, text, options, folder)
            with atomic_file(options.out / "weight_types.md") as file:
                file.write(render(results, options).encode())
    except (InputError, RunError) as error:
        raise SystemExit(str(error)) from error


if __name__ == "__main__":
    main()
