"""Runs real models on a GPU backend in each of its types, against the reference.

It writes gpu_types.md, and takes about 10 minutes on PoCL with two cores.
"""

import argparse
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import gguf
import numpy as np
from numpy.typing import NDArray
from pinfer_tune.backends.gpu.products import QUANTS
from tabulate import tabulate

from pinfer_tune.deploy.texts import builtin_texts
from pinfer_tune.engine.assembly import EngineSpec, open_engine
from pinfer_tune.engine.clusters import Clustering
from pinfer_tune.engine.device_plan import device_slot_bytes
from pinfer_tune.engine.knobs import Params
from pinfer_tune.hooks import registry
from pinfer_tune.measure.quality import kl_divergence
from pinfer_tune.model.checkpoint import Weights
from pinfer_tune.model.weight_types import WEIGHT_TYPES, Blocks, Bytes, Floats, Quant
from pinfer_tune.store.layout import Packing
from pinfer_tune.store.packer import ensure_store
from pinfer_tune.store.store import Store
from pinfer_tune.system.atomic import atomic_file
from pinfer_tune.system.cores import usable_cores
from pinfer_tune.system.progress import Reporter

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct")
PROMPT_TOKENS, DECODED_TOKENS = 56, 8
_MOST_KL_RATIO, _LEAST_KL = 2, 1e-4  # over the native backend's, which rounds inputs as well


def _levels(values: Floats, steps: NDArray[np.floating], low: int, high: int) -> NDArray[np.int16]:
    return np.rint(values / np.where(steps == 0, 1, steps)).clip(low, high).astype(np.int16)


def _steps(sizes: Floats, most: int) -> tuple[NDArray[np.int16], Floats, Bytes]:
    """A block's sizes as whole multiples of one f16: the multiples, the sizes, and its bytes."""
    unit = (sizes.max(axis=1, keepdims=True) / most).astype(np.float16)
    multiples = _levels(sizes, unit.astype(np.float32), 0, most)
    return multiples, multiples * unit.astype(np.float32), unit.reshape(-1, 1).view(np.uint8)


def _packed(fields: NDArray[np.int16], bits: int, run: int) -> NDArray[np.int64]:
    """Each byte takes one field from each of 8 / bits neighbouring runs."""
    runs = fields.reshape(len(fields), -1, 8 // bits, run) & (1 << bits) - 1
    return (runs << np.arange(0, 8, bits)[:, None]).sum(axis=2).reshape(len(fields), -1)


def _k_blocks(values: Floats, quant: Quant) -> Bytes:
    """Plain rounding. The gguf package only decodes these types."""
    if quant == "q6_k":
        parts = values.reshape(-1, 16, 16)
        scales, steps, unit = _steps(np.abs(parts).max(axis=2, keepdims=True) / 31, 127)
        levels = _levels(parts, steps, -32, 31) + 32
        fields = [_packed(levels, 4, 64), _packed(levels >> 4, 2, 32), scales[..., 0], unit]
        return np.hstack(fields).astype(np.uint8)
    parts, top = values.reshape(-1, 8, 32), 31 if quant == "q5_k" else 15
    minima, offsets, minimum_unit = _steps(-parts.min(axis=2, keepdims=True).clip(max=0), 63)
    scales, steps, unit = _steps((parts + offsets).max(axis=2, keepdims=True).clip(0) / top, 63)
    levels, both = _levels(parts + offsets, steps, 0, top), (scales[..., 0], minima[..., 0])
    fields = [unit, minimum_unit, *(one[:, :4] | one[:, 4:] >> 4 << 6 for one in both)]
    fields.append(both[0][:, 4:] & 15 | (both[1][:, 4:] & 15) << 4)
    fields += [_packed(levels >> 4, 1, 32)] * (quant == "q5_k") + [_packed(levels, 4, 32)]
    return np.hstack(fields).astype(np.uint8)


@dataclass(frozen=True)
class _Encoded:
    """A model's weights, also in the types that the packer only copies."""

    weights: Weights

    @property
    def identity(self) -> str:
        return self.weights.identity

    def read(self, name: str, rows: range, cols: range) -> Floats:
        return self.weights.read(name, rows, cols)

    def blocks(self, name: str, rows: range, cols: range, quant: Quant) -> Blocks | None:
        if WEIGHT_TYPES[quant].encode:
            return None
        values = self.read(name, rows, cols)
        is_mxfp4, shape = quant == "mxfp4", (len(rows), -1, WEIGHT_TYPES[quant].block_bytes)
        return (
            gguf.quantize(values, gguf.GGMLQuantizationType.MXFP4)
            if is_mxfp4
            else _k_blocks(values, quant)
        ).reshape(shape)


def _store(model: str, quant: Quant, root: Path) -> Store:
    """As in a GGUF, a matrix whose rows are no whole blocks is q8_0."""
    reader = registry.reader(model)
    description = reader.describe(model)
    spec, columns = description.architecture, {"embedding": 1, "head": 1}
    for layer in range(len(spec.layers)):
        shapes = spec.layer_matrices(layer) | spec.expert_matrices(layer)
        columns |= {f"{layer}.{name}": cols for name, (_, cols) in shapes.items()}
    width = WEIGHT_TYPES[quant].block_cols
    own: dict[str, Quant] = {
        name: quant if quant == "f16" or cols % width == 0 else "q8_0"
        for name, cols in columns.items()
    }
    weights, packing = (
        _Encoded(reader.weights(description)),
        Packing(spec, "own", "tile", own_quants=own),
    )
    return ensure_store(root, description, weights, packing, Reporter())


def _logits(store: Store, tokens: list[int], backend: str, **knobs: object) -> list[Floats]:
    usual = {
        "cache_size": 0,
        "hot_neuron_threshold": 1,
        "prefetch_depth": 0,
        "threads": usable_cores(),
    }
    usual |= {
        "cluster_size": store.layout.expert_neurons,
        "selector": store.architecture.selectors[0],
    }
    engine = open_engine(
        EngineSpec(store.folder, None, backend, len(tokens), Params.model_validate(usual | knobs))
    )
    engine.prefill(tokens[:PROMPT_TOKENS])
    found = [engine.output(index).copy() for index in range(PROMPT_TOKENS)]
    for token in tokens[PROMPT_TOKENS:]:
        engine.decode(token)
        found.append(engine.output().copy())
    return found


def _row(store: Store, backend: str) -> list[str]:
    tokens = store.load_tokenizer().encode(builtin_texts().evaluation)[
        : PROMPT_TOKENS + DECODED_TOKENS
    ]
    clustering, expected = (
        Clustering(store.packing.layouts, store.layout.expert_neurons),
        _logits(store, tokens, "reference"),
    )
    slot, on_device = device_slot_bytes(clustering), {"accelerator": backend, "offload": "token"}
    one_slot = {
        "vram_size": slot,
        "vram_cache_size": slot,
        "hot_neuron_threshold": 0,
        "cache_size": 8 * slot,
    }
    configs = [
        {},
        on_device | {"vram_size": clustering.count * slot},
        on_device | one_slot | {"adaptive_split": False},
    ]
    native, *others = (
        float(np.mean([*map(kl_divergence, expected, _logits(store, tokens, "native", **knobs))]))
        for knobs in configs
    )
    if not all(kl <= max(_MOST_KL_RATIO * native, _LEAST_KL) for kl in others):
        raise SystemExit(f"{store.architecture.name}: a KL of {others}, against native's {native}")
    guessed = np.argmax(expected[:-1], axis=1) == tokens[1:]
    return [f"{guessed.mean():.0%}", *(f"{kl:.1e}" for kl in (native, *others))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=("cuda", "opencl"), default="opencl")
    backend, rows = parser.parse_args().backend, []
    for model in MODELS:
        for quant in QUANTS:
            with TemporaryDirectory() as root:
                rows.append(
                    [
                        model.partition("/")[2],
                        quant,
                        *_row(_store(model, quant, Path(root)), backend),
                    ]
                )
            print(rows[-1], flush=True)
    headers = (
        "model",
        "type",
        "next tokens guessed",
        "native",
        "all on the device",
        "a cache of one slot",
    )
    table = tabulate(rows, headers, "github", disable_numparse=True)
    page = (
        f"# Real models on `{backend}`, in every type\n\n"
        f"`python reports/gpu_types.py` wrote this on: {registry.backend(backend).describe()}.\n"
        "The last three columns are the mean KL divergence from the reference backend on the same\n"
        f"weights, over a prompt of {PROMPT_TOKENS} tokens and {DECODED_TOKENS} decoded ones. "
        "The reference rounds no inputs.\nWith one slot, misses come from the disk, and each side "
        "computes half of them.\nSmolLM2's rows of 576 are no whole K blocks, so only its down "
        "matrices have those types.\nThe guesses are the reference's, and show that the weights "
        f"still make a working model.\n\n{table}\n"
    )
    with atomic_file(Path(__file__).with_suffix(".md")) as file:
        file.write(page.encode())


if __name__ == "__main__":
    main()
