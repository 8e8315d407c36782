"""Conditions on a runtime's knobs, such as `ubatch <= batch`."""

import ast
from collections.abc import Collection
from typing import Any

from pinfer_tune.system.errors import InputError, unknown
from pinfer_tune.targets.external.knobs import UNSET, Values

_ALLOWED = (
    ast.Expression, ast.Name, ast.Load, ast.Constant, ast.BoolOp, ast.boolop, ast.Compare,
    ast.Eq, ast.NotEq, ast.Lt, ast.LtE, ast.Gt, ast.GtE, ast.UnaryOp, ast.Not, ast.USub,
    ast.BinOp, ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod,
)  # fmt: skip
_TRUTHS: dict[Any, bool] = {"true": True, "false": False}  # a knob holds them as words


class Constraint:
    """Arithmetic, comparisons, and, or and not. It can call nothing, and reach no attribute."""

    def __init__(self, text: str, names: Collection[str]) -> None:
        self.text = text
        try:
            tree = ast.parse(text.strip(), mode="eval")
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            raise InputError(f"the constraint {text!r} is not an expression") from error
        if not all(isinstance(node, _ALLOWED) for node in ast.walk(tree)):
            raise InputError(
                f"the constraint {text!r} may hold only + - * / // %, comparisons, and, or and not"
            )
        for node in ast.walk(tree):
            if isinstance(node, ast.Constant):
                node.value = _TRUTHS.get(node.value, node.value)
        self._names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
        self._names -= _TRUTHS.keys()
        if strange := self._names - set(names):
            raise InputError(f"the constraint {text!r}: {unknown('name', min(strange), names)}")
        self._code = compile(tree, "constraint", "eval")

    def holds(self, values: Values) -> bool:
        known = _TRUTHS | {name: _TRUTHS.get(value, value) for name, value in values.items()}
        try:
            return bool(eval(self._code, {"__builtins__": {}}, known))
        except ArithmeticError:
            return False
        except TypeError as error:
            if any(values[name] == UNSET for name in self._names):
                return True  # the program's own default is taken to be sound
            raise InputError(f"the constraint {self.text!r} mixes words and numbers") from error
