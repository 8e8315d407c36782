"""Tunes and runs a synthetic model with Mixtral-8x7B's layer shapes, and writes scale.md.

It does the same with an eighth of the FFN, to show that only the disk needed grows with it.
The larger model takes 28 GiB of disk while the script runs.
"""

import argparse
import json
import math
import shutil
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from safetensors.numpy import save_file
from tabulate import tabulate
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from watching import watch

from pinfer_tune.system.atomic import atomic_file
from pinfer_tune.system.units import GIB, MIB, format_size

HIDDEN, NEURONS, EXPERTS, KV_WIDTH, VOCAB, MAX_LAYERS = 4096, 14336, 8, 1024, 32000, 8
BUDGETS = {NEURONS // 8: 768 * MIB, NEURONS: 3840 * MIB}
Shapes = dict[str, tuple[int, ...]]


def shards(layers: int, neurons: int) -> Iterator[Shapes]:
    yield {
        "model.embed_tokens": (VOCAB, HIDDEN),
        "lm_head": (VOCAB, HIDDEN),
        "model.norm": (HIDDEN,),
    }
    for layer in range(layers):
        shapes: Shapes = {f"{name}_layernorm": (HIDDEN,) for name in ("input", "post_attention")}
        shapes |= {
            f"self_attn.{x}_proj": (KV_WIDTH if x in "kv" else HIDDEN, HIDDEN) for x in "qkvo"
        }
        shapes["block_sparse_moe.gate"] = (EXPERTS, HIDDEN)
        for expert, part in np.ndindex(EXPERTS, 3):
            shape = (HIDDEN, neurons) if part == 1 else (neurons, HIDDEN)
            shapes[f"block_sparse_moe.experts.{expert}.w{part + 1}"] = shape
        yield {f"model.layers.{layer}.{name}": shape for name, shape in shapes.items()}


def write_model(folder: Path, layers: int, neurons: int) -> None:
    """Every matrix is a window, at a random place, on one pool of random numbers."""
    generator, files = np.random.default_rng(0), {}
    pool = ((generator.random(2 * VOCAB * HIDDEN, np.float32) - 0.5) / 20).astype(np.float16)
    for index, shapes in enumerate(shards(layers, neurons)):
        tensors = {}
        for name, shape in shapes.items():
            window = pool[generator.integers(len(pool) // 2) :][: math.prod(shape)].reshape(shape)
            tensors[f"{name}.weight"] = window if len(shape) > 1 else np.ones_like(window)
        save_file(tensors, folder / f"{index}.safetensors")
        files |= dict.fromkeys(tensors, f"{index}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    config = {"model_type": "mixtral", "hidden_size": HIDDEN, "intermediate_size": neurons}
    sizes = {"vocab_size": VOCAB, "num_hidden_layers": layers, "num_attention_heads": 32}
    (folder / "config.json").write_text(json.dumps(config | sizes))

    characters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({c: i for i, c in enumerate(characters)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))


def measure(folder: Path, layers: int, neurons: int) -> dict[str, str]:
    write_model(folder, layers, neurons)
    stores, out, budget = folder / "stores", folder / "tuned", BUDGETS[neurons]
    setup = (
        "--quant",
        "q4_0",
        "--context",
        512,
        "--max-kl",
        0,
        "--memory",
        budget,
        "--store-dir",
        stores,
    )

    def packed() -> bool:
        return any(stores.glob("[0-9a-f]*"))

    run = watch("run", folder, *setup, "--time", "1m", "--out", out, packed=packed)
    tuned, (packing, tuning) = run.output, run.together_bytes
    generating = max(watch("generate", out, "x" * 500).together_bytes)
    return {
        "Neurons in an expert": str(neurons),
        "Store": format_size(sum(path.stat().st_size for path in stores.glob("*/*.bin"))),
        "Budget": format_size(budget),
        "Peak while packing": format_size(packing),
        "Peak while tuning, above the budget": format_size(max(tuning - budget, 0)),
        "Peak of `generate`, context full": format_size(generating),
        "Read per token": format_size(tuned["measured"]["read_bytes_per_token"]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", type=Path, required=True, help="a folder on the disk to use")
    root = parser.parse_args().dir
    layer_bytes = 3 * EXPERTS * NEURONS * HIDDEN * (2 + 18 / 32)  # the checkpoint and the store
    layers = min(MAX_LAYERS, int((shutil.disk_usage(root).free / 2 - GIB) / layer_bytes))
    if layers < 1:
        raise SystemExit(f"half of the free space in {root} does not hold one layer")
    columns = []
    for neurons in BUDGETS:
        with TemporaryDirectory(dir=root) as folder:
            columns.append(measure(Path(folder), layers, neurons))
    rows = [[name, *(column[name] for column in columns)] for name in columns[0]]
    method = (
        f"Written by `reports/scale.py`. A synthetic model of {layers} layers with Mixtral-8x7B's "
        "shapes, at Q4_0, and the same with an eighth of its FFN. Memory is that of all the "
        "command's processes together, sampled from outside ten times a second. The routing is "
        "random, so the reads say nothing about the real model."
    )
    table = tabulate(rows, ["", "An eighth", "Full size"], "github", disable_numparse=True)
    with atomic_file(Path(__file__).with_name("scale.md")) as file:
        file.write(f"# Scale\n\n{method}\n\n{table}\n".encode())


if __name__ == "__main__":
    main()
