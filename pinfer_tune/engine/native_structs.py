"""Matrices and norms, as the fields of the C structs that stand for them."""

from typing import Any

from pinfer_tune.hooks.host import Norm
from pinfer_tune.model.blocks import Matrix
from pinfer_tune.system.native import constant, pointer


def c_matrix(matrix: Matrix, rows: int | None = None) -> dict[str, Any]:
    sizes = {"rows": rows or matrix.rows, "cols": matrix.cols}
    return {"data": pointer(matrix.data), "type": constant(matrix.quant), **sizes}


def c_norm(norm: Norm) -> dict[str, Any]:
    return {"weights": pointer(norm.weights), "bias": pointer(norm.bias)}
