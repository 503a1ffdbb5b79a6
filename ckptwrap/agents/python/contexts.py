"""A `with` block may have changed something that no snapshot sees, so only known ones pass."""

from __future__ import annotations

from types import BuiltinMethodType, MethodType
from typing import Any

from ckptwrap.agents.python import origins, wishes
from ckptwrap.agents.python.basics import Blocked, type_name
from ckptwrap.agents.python.pickler import is_users_class, package_of

# Their managers change only what settings.py saves.
_KNOWN = {"numpy", "scipy", "pandas", "sklearn", "torch", "matplotlib", "tqdm", "mpmath", "click"}
_UNKNOWN_STANDARD = {"unittest", "cProfile", "profile"}


def check(stack: list[Any]) -> None:
    for value in stack:
        if type(value) in (MethodType, BuiltinMethodType) and value.__name__ == "__exit__":
            _check(value.__self__)


def _check(manager: Any) -> None:
    kind = type(manager)
    name, package = type_name(kind), package_of(kind)
    if is_users_class(kind) or any(manager is value for value, _ in wishes.left_out):
        return
    if name == "contextlib._GeneratorContextManager" and manager.gen.gi_frame:
        namespace = manager.gen.gi_frame.f_globals
        if origins.is_users(namespace):
            return
        name = f"{namespace['__name__']}.{manager.gen.__name__}"
        package = name.partition(".")[0]
    is_standard = origins.is_standard(package) and package not in _UNKNOWN_STANDARD
    if not is_standard and package not in (*_KNOWN, *wishes.trusted):
        raise Blocked(
            f"a `with` block of {name}",
            "Keep the long loop outside that block, or see ckptwrap.leave_out",
        )
