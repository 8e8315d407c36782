"""The FFN of some neurons as an ONNX graph, in the few operators that NPU providers share."""

from functools import cache
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from pinfer_tune.plugin import Layout

_OPSET, _IR_VERSION = 17, 8
_STEP_SLOPE = 1e4  # as steep as half precision safely allows


class _Builder:
    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def _name(self, operand: str | float) -> str:
        if isinstance(operand, str):
            return operand
        name = f"constant{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.array(operand, np.float32), name))
        return name

    def __call__(self, operator: str, *operands: str | float, **attributes: int) -> str:
        name = f"{operator}{len(self.nodes)}"
        inputs = [self._name(operand) for operand in operands]
        self.nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def weights(self, name: str, *shape: int) -> str:
        """A constant whose values the session supplies, so that graphs can share them."""
        tensor = TensorProto(name=name, data_type=TensorProto.FLOAT, dims=shape)
        tensor.data_location = TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value=name)
        self.constants.append(tensor)
        return name


def _activate(op: _Builder, activation: str, x: str) -> str:
    if activation in ("relu", "drelu"):
        return op("Relu", x)
    if activation == "silu":
        return op("Mul", x, op("Sigmoid", x))
    cubic = op("Mul", x, op("Add", op("Mul", op("Mul", x, x), 0.0713548), 1.59576912))
    return op("Mul", x, op("Sigmoid", cubic))  # GELU's tanh form


def _above(op: _Builder, a: str, minus_threshold: str) -> str:
    """1 where |a| passes the threshold, and otherwise 0. Not every provider has comparisons."""
    size = op("Add", op("Relu", a), op("Relu", op("Mul", a, -1.0)))
    step = op("Add", size, minus_threshold)
    for _ in range(2):
        step = op("Clip", op("Mul", step, _STEP_SLOPE), 0.0, 1.0)
    return step


@cache
def build_graph(layout: Layout, neurons: int, tokens: int) -> bytes:
    """The input `scales` has a value per neuron, which is 0 if it is masked or not submitted."""
    op, hidden = _Builder(), layout.hidden

    def project(name: str) -> str:
        return op("Gemm", "inputs", op.weights(name, neurons, hidden), transB=1)

    gate = op("Add", project("gate" if layout.gated else "up"), "biases")
    a = _activate(op, layout.activation, gate)
    a = op("Mul", a, op("Mul", _above(op, a, "minus_threshold"), "scales"))
    if layout.gated:
        up = project("up")
        a = op("Mul", a, op("Relu", up) if layout.activation == "drelu" else up)
    outputs = op("MatMul", a, op.weights("down", neurons, hidden))

    shapes = {
        "inputs": (tokens, hidden),
        "scales": (tokens, neurons),
        "biases": (1, neurons),
        "minus_threshold": (1, 1),
        outputs: (tokens, hidden),
    }
    *graph_inputs, graph_output = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)
        for name, shape in shapes.items()
    )
    model = helper.make_model(
        helper.make_graph(op.nodes, "ffn", graph_inputs, [graph_output], op.constants),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
    )
    return bytes(model.SerializeToString())
