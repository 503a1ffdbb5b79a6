"""The few notions that every part of a snapshot shares."""

from __future__ import annotations

from typing import Any, Callable

Reduction = Any  # what __reduce__ returns, or NotImplemented for the usual way

CLOSE_IT = "Delete it once it has served, or wrap it in ckptwrap.leave_out(it, rebuild=FUNCTION)"


class Blocked(Exception):
    """No snapshot can be taken at this point. The message is for the user."""

    def __init__(self, what: str, remedy: str = CLOSE_IT) -> None:
        super().__init__(what)
        self.remedy = remedy


class Mismatch(Exception):
    """The snapshot is sound, but not for this interpreter or these libraries."""


class Call:
    """Pickles as the result of a call, which is made when the pickle is loaded."""

    __slots__ = ("reduction",)

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.reduction = function, arguments


class Empty:
    """Stands for a slot that holds nothing, not even None."""


def staged(make: Call, finish: Callable[..., Any], *arguments: Any) -> Reduction:
    """Make an object, then `finish(it, *arguments)`. Only the arguments may refer back to it."""
    return (*make.reduction, (finish, arguments), None, None, _finish)


def _finish(target: Any, state: tuple[Callable[..., Any], tuple[Any, ...]]) -> None:
    state[0](target, *state[1])


def first(*results: Any) -> Any:
    """For Calls that are made for their effects, in order."""
    return results[0]


def type_name(kind: type) -> str:
    module = getattr(kind, "__module__", "builtins")
    return kind.__qualname__ if module == "builtins" else f"{module}.{kind.__qualname__}"
