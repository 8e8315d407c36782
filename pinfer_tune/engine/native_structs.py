"""Matrices and norms, as the fields of the C structs that stand for them."""

from functools import cache
from typing import Any

from pinfer_tune.hooks.host import Norm
from pinfer_tune.model.blocks import Matrix
from pinfer_tune.model.weight_types import WEIGHT_TYPES, Quant, codebook
from pinfer_tune.system.errors import RunError
from pinfer_tune.system.native import constant, ffi, lib, pointer


@cache
def c_type(quant: Quant) -> int:
    """The enumerator of a type, whose kernels are given any codebook first."""
    if WEIGHT_TYPES[quant].has_codebook:
        values = codebook(quant)
        if not lib.pt_set_codebook(
            constant(quant), ffi.from_buffer("int8_t[]", values), values.size
        ):
            raise RunError(f"the gguf package has a codebook of another size for {quant}")
    return constant(quant)


def c_matrix(matrix: Matrix, rows: int | None = None) -> dict[str, Any]:
    sizes = {"rows": rows or matrix.rows, "cols": matrix.cols}
    return {"data": pointer(matrix.data), "type": c_type(matrix.quant), **sizes}


def c_norm(norm: Norm) -> dict[str, Any]:
    return {"weights": pointer(norm.weights), "bias": pointer(norm.bias)}
