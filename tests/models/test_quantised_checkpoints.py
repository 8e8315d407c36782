"""MXFP4 and FP8 checkpoints, against transformers' dequantisers and torch's float8."""

import math
import tracemalloc

import gguf
import numpy as np
import pytest
import torch
from pinfer_tune.plugins.huggingface.quantised import (
    check_quantization,
    expert_quant,
    logical_tensors,
)
from pinfer_tune.plugins.huggingface.safetensors_file import read_header
from safetensors.torch import save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, _dequantize_fp8_weight
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from pinfer_tune.system.errors import InputError

MXFP4 = {"quant_method": "mxfp4"}


def fp8(block):
    return {"quant_method": "fp8", "weight_block_size": block}


def random_bytes(*shape, low=0, high=256):
    return torch.from_numpy(np.random.default_rng(0).integers(low, high, shape, np.uint8))


def float8(*shape):
    return random_bytes(*shape).view(torch.float8_e4m3fn)


def random_scales(shape, dtype):
    if dtype.itemsize == 1:
        return random_bytes(*shape, low=110, high=135).view(dtype)
    return torch.tensor(np.random.default_rng(1).uniform(0.01, 2, shape)).to(dtype)


def opened(folder, tensors, config):
    save_file(tensors, folder / "model.safetensors")
    return logical_tensors(read_header(folder / "model.safetensors"), config)


def assert_reads(tensor, expected):
    """Whole, and in windows that cut through blocks and experts."""
    tensor.check(tuple(expected.shape), "the test")
    matrix, rng = expected.flatten(0, -2).numpy(), np.random.default_rng(0)
    windows = [[range(size) for size in matrix.shape]]
    for _ in range(20):
        windows.append([range(*sorted(rng.choice(size + 1, 2, False))) for size in matrix.shape])
    for rows, cols in windows:
        found = tensor.read(rows, cols)
        assert found.dtype == np.float32
        np.testing.assert_array_equal(found, matrix[np.ix_(rows, cols)])


def test_mxfp4_gives_transformers_values_as_floats_and_as_gguf_blocks(tmp_path):
    codes, scales = random_bytes(3, 10, 5, 16), random_bytes(3, 10, 5, low=100, high=140)
    stored = {"up_blocks": codes, "up_scales": scales, "up_bias": torch.arange(6.0).reshape(3, 2)}
    tensors = opened(tmp_path, stored, MXFP4)
    assert {key: one.quant for key, one in tensors.items()} == {
        "up_blocks": "mxfp4",
        "up_bias": None,
    }
    assert_reads(tensors["up_bias"], stored["up_bias"])
    expected = convert_moe_packed_tensors(codes, scales, dtype=torch.float32).transpose(1, 2)
    assert_reads(tensors["up_blocks"], expected)
    blocks = tensors["up_blocks"].blocks(range(8, 23), range(40, 100))
    values = gguf.dequantize(blocks.reshape(15, -1), gguf.GGMLQuantizationType.MXFP4)
    np.testing.assert_array_equal(values, expected.flatten(0, 1)[8:23, 32:128])


def test_every_fp8_code_has_torchs_value(tmp_path):
    codes = torch.arange(256, dtype=torch.uint8).reshape(16, 16).view(torch.float8_e4m3fn)
    tensors = opened(tmp_path, {"a.weight": codes, "a.weight_scale": torch.ones(1)}, fp8(None))
    assert_reads(tensors["a.weight"], codes.float())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e8m0fnu])
@pytest.mark.parametrize(
    ("shape", "block", "grid"),
    [
        ((256, 384), [128, 128], (2, 3)),
        ((192, 130), [128, 128], (2, 2)),  # ragged, although the grid divides it
        ((3, 20, 70), [8, 32], (3, 3, 3)),
        ((20, 70), None, ()),
        ((3, 20, 70), None, (3, 1, 1)),
    ],
)
def test_fp8_gives_transformers_values(tmp_path, shape, block, grid, dtype):
    codes, scales = float8(*shape), random_scales(grid, dtype)
    stored = {"a.weight": codes, "a.weight_scale_inv": scales, "a.activation_scale": torch.ones(())}
    tensors = opened(tmp_path, stored, fp8(block))
    assert {key: one.quant for key, one in tensors.items()} == {"a.weight": None}
    assert_reads(tensors["a.weight"], _dequantize_fp8_weight(codes, scales, block, torch.float32))


def test_stacked_experts_may_have_blocks_of_their_own_and_exponents_as_bytes(tmp_path):
    codes, scales = float8(2, 6, 96), random_scales((2, 6, 3), torch.uint8)
    stored = {"up": codes, "up_scale_inv": scales, "up_activation_scale": torch.ones(2)}
    (tensor,) = opened(tmp_path, stored, fp8([128, 128])).values()
    assert_reads(tensor, Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32))


def test_a_read_takes_memory_for_its_window_alone(tmp_path):
    stored = {
        "a": float8(4, 1024, 1024),
        "a_scale_inv": random_scales((4, 1024, 128), torch.float32),
        "b_blocks": random_bytes(16, 4096, 32, 16),
        "b_scales": random_bytes(16, 4096, 32),
    }
    for tensor in opened(tmp_path, stored, fp8([1, 8])).values():
        tracemalloc.start()
        tensor.check(tensor.shape, "the test")
        tensor.read(range(1020, 1028), range(1024))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < math.prod(tensor.shape[-2:]) / 4


DAMAGE = {
    "its scales, a_scale_inv, are missing": {"a": float8(4, 64)},
    "its scales, a_scales, are missing": {"a_blocks": random_bytes(4, 2, 16)},
    r"a_scale_inv has shape \[3, 2\]": {"a": float8(4, 64), "a_scale_inv": torch.ones(3, 2)},
    r"a_scale_inv has shape \[2\]": {"a": float8(4, 64), "a_scale_inv": torch.ones(2)},
    r"a_scale_inv has shape \[0, 2\]": {"a": float8(4, 64), "a_scale_inv": torch.ones(0, 2)},
    "a_scale_inv is I64": {"a": float8(4, 64), "a_scale_inv": torch.ones(1, 1).long()},
    "a is F8_E5M2": {"a": random_bytes(4, 64).view(torch.float8_e5m2)},
    r"a has shape \[4, 32\], but": {"a": float8(4, 32), "a_scale_inv": torch.ones(())},
    r"a_scales has shape \[4, 3\]": {
        "a_blocks": random_bytes(4, 2, 16),
        "a_scales": random_bytes(4, 3),
    },
    r"a_blocks has shape \[4, 4, 8\]": {
        "a_blocks": random_bytes(4, 4, 8),
        "a_scales": random_bytes(4, 2),
    },
}


@pytest.mark.parametrize("message", DAMAGE)
def test_tensors_that_do_not_fit_are_refused_by_name(tmp_path, message):
    stored = DAMAGE[message]
    with pytest.raises(InputError, match=message):
        opened(tmp_path, stored, fp8([2, 32]))[min(stored)].check((4, 64), "the test")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "gptq", "bits": 4}, "gptq"),
        ({"quant_method": "compressed-tensors"}, "compressed-tensors"),
        ({"load_in_4bit": True}, "an unnamed method"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt=e5m2"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, "expert_dtype=fp4"),
        (fp8([128, 0]), "weight_block_size"),
        (fp8(128), "weight_block_size"),
        ("fp8", "must be an object"),
    ],
)
def test_another_quantisation_is_refused_by_name(config, message):
    with pytest.raises(InputError, match=message):
        check_quantization(config)


def test_only_mxfp4_experts_keep_their_type():
    configs = [MXFP4, fp8([128, 128]), None]
    assert [expert_quant(config) for config in configs] == ["mxfp4", None, None]
