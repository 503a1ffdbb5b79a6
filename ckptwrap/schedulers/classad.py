"""Reading the job and machine ads. HTCondor's own bindings are too large to send to every node."""

import ast
import operator
import re
from collections.abc import Callable

_ARITHMETIC: dict[type, Callable[[float, float], float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}


class ClassAd:
    def __init__(self, text: str) -> None:
        pairs = re.findall(r"^[ \t]*(\w+)[ \t]*=[ \t]*(.*?)\s*$", text, re.MULTILINE)
        self._expressions: dict[str, str] = {name.lower(): expression for name, expression in pairs}

    def __contains__(self, name: str) -> bool:
        return self._expressions.get(name.lower(), "undefined").lower() != "undefined"

    def text(self, name: str) -> str:
        expression = self._expressions[name.lower()] if name in self else ""
        return expression.removeprefix('"').removesuffix('"').replace('\\"', '"')

    def items(self, name: str, separators: str = ",") -> list[str]:
        items = (item.strip() for item in re.split(f"[{separators}]", self.text(name)))
        return [item for item in items if item]

    def number(self, name: str) -> float | None:
        """The value of arithmetic on numbers and other attributes; None for anything else."""
        try:
            return self._evaluate(ast.Name(name))
        except (SyntaxError, ValueError, LookupError, ArithmeticError, RecursionError):
            return None

    def _evaluate(self, node: ast.expr) -> float:
        match node:
            case ast.Constant(int(value) | float(value)):
                return value
            case ast.Name(name):
                return self._evaluate(ast.parse(self._expressions[name.lower()], mode="eval").body)
            case ast.BinOp(left, operation, right):
                return _ARITHMETIC[type(operation)](self._evaluate(left), self._evaluate(right))
        raise ValueError(node)
