"""Finds the names by which the script knows its large arrays, such as `u` and `grid.fields.u`."""

from __future__ import annotations

import gc
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from types import (
    FrameType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

_MOST_OBJECTS = 100_000
_MOST_MEMBERS = 10_000
_MOST_DEPTH = 8
_DEAD_ENDS = (
    str,
    bytes,
    int,
    float,
    complex,
    type,
    ModuleType,
    FunctionType,
    MethodType,
    FrameType,
)
_UNSPOKEN = ("_parameters", "_buffers", "_modules")  # torch's, between a model and its weights


def find(variables: list[tuple[str, Any]], wanted: Iterable[int]) -> dict[int, list[str]]:
    """The names of the objects with those ids. Variables are `name` or `scope.name`.

    A name without its scope means the first variable of that name, so they come outermost first.
    """
    names: dict[int, list[str]] = {each: [] for each in wanted}
    roots: dict[str, Any] = {}
    for label, value in variables:
        roots.setdefault(label.rpartition(".")[2], value)
        roots.setdefault(label, value)
    queue = deque((root, root, value, 0) for root, value in roots.items())
    seen: dict[tuple[str, int], Any] = {}
    while queue and names:
        root, path, value, depth = queue.popleft()
        if id(value) in names:
            names[id(value)].append(path)
        elif (root, id(value)) not in seen and not issubclass(type(value), _DEAD_ENDS):
            seen[root, id(value)] = value
            if depth < _MOST_DEPTH and len(seen) + len(queue) < _MOST_OBJECTS:
                for key, member in islice(_members(value), _MOST_MEMBERS):
                    is_spoken = type(key) in (str, int) and key not in _UNSPOKEN
                    queue.append((root, f"{path}.{key}" if is_spoken else path, member, depth + 1))
    _fields.cache_clear()
    return names


def _members(value: Any) -> Iterable[tuple[Any, Any]]:
    """Without running any of the script's code."""
    kind: Any = type(value)
    if issubclass(kind, dict):
        return dict.items(value)
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return zip(kind._fields, tuple.__iter__(value))
    for base in (list, tuple, deque):
        if issubclass(kind, base):
            return enumerate(base.__iter__(value))
    members: dict[str, Any] = {}
    for name, field in _fields(kind):
        with suppress(AttributeError):  # an empty slot
            held = field.__get__(value)
            members.update(held if name == "__dict__" else {name: held})
    return members.items() or [(None, each) for each in gc.get_referents(value)]


@lru_cache(256)
def _fields(kind: type) -> list[tuple[str, Any]]:
    return [
        (name, field)
        for base in kind.__mro__
        for name, field in vars(base).items()
        if (type(field) is MemberDescriptorType and not name.startswith("__"))
        or (name == "__dict__" and type(field) in (GetSetDescriptorType, MemberDescriptorType))
    ]
