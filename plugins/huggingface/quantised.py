"""Joins a quantised checkpoint's codes with their scales: gpt-oss's MXFP4, and FP8."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from pinfer_tune.model.places import FileTensor, Shape
from pinfer_tune.model.tensor_files import StoredTensor, check_shape
from pinfer_tune.model.weight_types import BLOCK, Blocks, Floats, Quant, dequantise
from pinfer_tune.system.errors import InputError

_METHODS = ("fp8", "mxfp4")
_DEFAULT_BLOCK = (128, 128)
_CODE_BYTES = BLOCK // 2  # of an MXFP4 block
_EXPONENT_TYPES = ("U8", "F8_E8M0")  # a byte e stands for 2^(e - 127)
_ACTIVATION_SCALES = (".activation_scale", "_activation_scale", ".input_scale")


@dataclass(frozen=True)
class _Mxfp4Tensor:
    codes: StoredTensor  # [..., blocks, 16]
    exponents: StoredTensor  # [..., blocks]
    quant: Quant = "mxfp4"

    @property
    def name(self) -> str:
        return self.codes.name

    @property
    def shape(self) -> Shape:
        return (*self.codes.shape[:-2], 2 * math.prod(self.codes.shape[-2:]))

    def check(self, shape: Shape, implied_by: str) -> None:
        check_shape(self.codes.where, self.shape, shape, implied_by)
        grid = (*shape[:-1], shape[-1] // BLOCK)
        self.codes.check_bytes((*grid, _CODE_BYTES), implied_by, ("U8",))
        self.exponents.check_bytes(grid, implied_by, _EXPONENT_TYPES)

    def blocks(self, rows: range, cols: range) -> Blocks:
        return _mxfp4_blocks(self, rows, range(cols.start // BLOCK, -(-cols.stop // BLOCK)))

    def read(self, rows: range, cols: range) -> Floats:
        with np.errstate(all="ignore"):  # the packer refuses an infinity by name
            values = dequantise(self.blocks(rows, cols), self.quant)
        first = cols.start % BLOCK
        return values[:, first : first + len(cols)]


@lru_cache(maxsize=1)  # the packer asks for a slab's values, and then for its blocks
def _mxfp4_blocks(tensor: _Mxfp4Tensor, rows: range, across: range) -> Blocks:
    """A stored byte holds two neighbouring columns. In GGUF, it holds two that are 16 apart."""
    flat = replace(tensor.codes, shape=(*tensor.shape[:-1], tensor.shape[-1] // 2))
    codes = flat.read_bytes(rows, range(across.start * _CODE_BYTES, across.stop * _CODE_BYTES))
    first, second = np.split(codes.reshape(len(rows), len(across), _CODE_BYTES), 2, axis=2)
    blocks = np.empty((len(rows), len(across), 1 + _CODE_BYTES), np.uint8)
    blocks[..., 0] = tensor.exponents.read_bytes(rows, across)
    blocks[..., 1::2] = first & 15 | second << 4
    blocks[..., 2::2] = first >> 4 | second & 240
    return blocks


def _e4m3_values() -> Floats:
    """A sign, four bits of exponent and three of fraction. There is no infinity."""
    exponent, fraction = np.divmod(np.arange(128), 8)
    sizes = np.where(exponent, 8 + fraction, 2 * fraction) * 2.0 ** (exponent - 10)
    sizes[-1] = np.nan
    return np.concatenate([sizes, -sizes]).astype(np.float32)


_E4M3 = _e4m3_values()
_E8M0 = np.append(2.0 ** np.arange(-127, 128), np.nan).astype(np.float32)


@dataclass(frozen=True)
class _Fp8Tensor:
    """One matrix, or a stack of them. Each block of a matrix has a scale."""

    codes: StoredTensor
    scales: StoredTensor
    declared_block: Shape | None
    quant: None = None

    @property
    def name(self) -> str:
        return self.codes.name

    @property
    def shape(self) -> Shape:
        return self.codes.shape

    def _grid(self) -> Shape:
        """The numbers of blocks down and across each matrix."""
        is_single = self.scales.shape == self.shape[:-2] or math.prod(self.scales.shape) == 1
        return (1, 1) if is_single else self.scales.shape[-2:]

    def _block(self) -> Shape:
        """The config's size, whose last blocks may be ragged, or else one that divides evenly."""
        grid, matrix, declared = self._grid(), self.shape[-2:], self.declared_block
        stacked = math.prod(self.scales.shape) == math.prod(self.shape[:-2]) * math.prod(grid)
        if len(grid) == len(matrix) == 2 and stacked and 0 not in grid:
            if declared and grid == (-(-matrix[0] // declared[0]), -(-matrix[1] // declared[1])):
                return declared
            if not (matrix[0] % grid[0] or matrix[1] % grid[1]):
                return matrix[0] // grid[0], matrix[1] // grid[1]
        raise InputError(
            f"{self.scales.where} has shape {list(self.scales.shape)}, which is not a scale for "
            f"each block of {list(self.shape)}"
        )

    def check(self, shape: Shape, implied_by: str) -> None:
        self.codes.check_bytes(shape, implied_by, ("F8_E4M3",))
        if self.scales.dtype in _EXPONENT_TYPES:
            self.scales.check_bytes(self.scales.shape, implied_by, _EXPONENT_TYPES)
        else:
            self.scales.check(self.scales.shape, implied_by)
        self._block()

    def _read_scales(self, rows: range) -> Floats:
        """[rows, blocks across]"""
        (down, across), height = self._grid(), self._block()[0]
        matrix, row = np.divmod(np.arange(rows.start, rows.stop), self.shape[-2])
        wanted = matrix * down + row // height
        table = replace(self.scales, shape=(math.prod(self.scales.shape) // across, across))
        window = range(wanted[0], wanted[-1] + 1), range(across)
        is_exponent = table.dtype in _EXPONENT_TYPES
        scales = _E8M0.take(table.read_bytes(*window)) if is_exponent else table.read(*window)
        by_row: Floats = scales.take(wanted - wanted[0], axis=0)
        return by_row

    def read(self, rows: range, cols: range) -> Floats:
        values: Floats = _E4M3.take(self.codes.read_bytes(rows, cols))
        block_of = np.arange(cols.start, cols.stop) // self._block()[1]
        with np.errstate(all="ignore"):  # the packer refuses a NaN by name
            values *= self._read_scales(rows).take(block_of, axis=1)
        return values

    def blocks(self, rows: range, cols: range) -> Blocks:
        raise TypeError(f"{self.name} is read as floats")


def _declared_block(quantization_config: Mapping[str, Any]) -> Shape | None:
    size = quantization_config.get("weight_block_size", _DEFAULT_BLOCK)
    if size is None:
        return None
    is_pair = isinstance(size, list | tuple) and len(size) == 2
    if not is_pair or not all(type(side) is int and 0 < side < 1 << 31 for side in size):
        raise InputError(f"weight_block_size must be two positive integers, not {size!r}")
    return tuple(size)


def check_quantization(quantization_config: Mapping[str, Any] | None) -> None:
    if not quantization_config:
        return
    if not isinstance(quantization_config, Mapping):
        raise InputError(f"quantization_config must be an object, not {quantization_config!r}")
    method = quantization_config.get("quant_method")
    if method not in _METHODS:
        raise InputError(
            f"weights quantised with {method or 'an unnamed method'} are not supported, only "
            f"{' and '.join(_METHODS)}; use the original checkpoint, or a GGUF"
        )
    if method == "fp8":
        _declared_block(quantization_config)
        for key, supported in (("fmt", "e4m3"), ("expert_dtype", "fp8")):
            if supported not in str(value := quantization_config.get(key) or supported):
                raise InputError(f"fp8 weights with {key}={value} are not supported")


def expert_quant(quantization_config: Mapping[str, Any] | None) -> Quant | None:
    """The engine's type that holds the routed experts as they are stored, if any does."""
    check_quantization(quantization_config)
    return "mxfp4" if (quantization_config or {}).get("quant_method") == "mxfp4" else None


def logical_tensors(
    stored: Mapping[str, StoredTensor], quantization_config: Mapping[str, Any] | None
) -> dict[str, FileTensor]:
    """Codes and their scales become one tensor, under the codes' key. Nothing is read yet."""
    check_quantization(quantization_config)
    tensors: dict[str, FileTensor] = {
        key: tensor for key, tensor in stored.items() if not key.endswith(_ACTIVATION_SCALES)
    }

    def take_scales(key: str, codes: StoredTensor) -> StoredTensor:
        if key not in stored:
            raise InputError(f"{codes.where} is quantised, but its scales, {key}, are missing")
        tensors.pop(key, None)
        return stored[key]

    for key, codes in stored.items():
        if key.endswith("_blocks") and codes.dtype == "U8":
            scales = take_scales(key.removesuffix("_blocks") + "_scales", codes)
            tensors[key] = _Mxfp4Tensor(codes, scales)
        elif codes.dtype == "F8_E4M3":
            # A lookup table's one scale has the shorter name.
            ending = "_scale" if f"{key}_scale" in stored else "_scale_inv"
            block = _declared_block(quantization_config or {})
            tensors[key] = _Fp8Tensor(codes, take_scales(key + ending, codes), block)
    return tensors
