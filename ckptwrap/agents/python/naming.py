"""Finds the names by which the script knows its large arrays, such as `u` and `grid.fields.u`."""

from __future__ import annotations

import gc
import types
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from typing import Any

_MOST_OBJECTS = 30_000  # for each variable
_MOST_MEMBERS = 20_000
_MOST_DEPTH = 8
_CODE = type, types.ModuleType, types.FunctionType, types.MethodType, types.FrameType
_DEAD_ENDS = str, bytes, int, float, complex, type(None), *_CODE
_UNSPOKEN = ("_parameters", "_buffers", "_modules")  # torch's, between a model and its weights

Name = tuple[str, int]  # and how many of its parts a pattern must spell out


def find(variables: list[tuple[str, Any]], wanted: set[int]) -> dict[int, list[Name]]:
    """The names of the objects with those ids. Variables are `name` or `scope:name`.

    A name without its scope means the first variable of that name, so they come outermost first.
    """
    roots: dict[str, Any] = {}
    for label, value in variables if wanted else ():
        roots.setdefault(label.rpartition(":")[2], value)
        roots.setdefault(label, value)
    values = {id(each): each for each in roots.values() if not issubclass(type(each), _DEAD_ENDS)}
    walks = {key: list(_walk(value, wanted, values)) for key, value in values.items()}
    _fields.cache_clear()

    reached = {key: {target for target, _, _ in walk} for key, walk in walks.items()}
    names: dict[int, list[Name]] = {}
    for label, value in roots.items():
        for target, path, crossed in walks.get(id(value), ()):
            if target in wanted:
                # What lies behind a pointer back to its owner is not something that it holds.
                behind = [depth + 2 for other, depth in crossed if id(value) in reached[other]]
                names.setdefault(target, []).append((".".join((label, *path)), max([1, *behind])))
    return names


def _walk(root: Any, wanted: set[int], roots: dict[int, Any]) -> Iterator[tuple[int, Any, Any]]:
    """Each wanted object or other root that is met, the path to it, and the roots on that path."""
    queue: deque[tuple[Any, Any, Any]] = deque([(root, (), ())])
    seen = {id(root): root}
    while queue:
        value, path, crossed = queue.popleft()
        if id(value) in wanted or id(value) in roots:
            yield id(value), path, crossed
            crossed = crossed if value is root else (*crossed, (id(value), len(path)))
        if id(value) in wanted or len(path) >= _MOST_DEPTH or len(seen) > _MOST_OBJECTS:
            continue
        for key, member in islice(_members(value), _MOST_MEMBERS):
            is_new = id(member) not in seen or id(member) in wanted
            if is_new and not issubclass(type(member), _DEAD_ENDS):
                seen[id(member)] = member
                is_spoken = type(key) in (str, int) and key not in _UNSPOKEN
                part = (str(key).replace(".", "_"),) if is_spoken else ()
                queue.append((member, path + part, crossed))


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
    slot, getter = types.MemberDescriptorType, types.GetSetDescriptorType
    return [
        (name, field)
        for base in kind.__mro__
        for name, field in vars(base).items()
        if (type(field) is slot and not name.startswith("__"))
        or (name == "__dict__" and type(field) in (slot, getter))
    ]
