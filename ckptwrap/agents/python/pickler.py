"""The C pickler, taught to save the user's code by value and everything else as it really is."""

from __future__ import annotations

import copyreg
import importlib
import io
import marshal
import pickle
import sys
from collections import deque
from typing import Any, Callable, TypeVar

from ckptwrap.agents.python import origins
from ckptwrap.agents.python.basics import Call, Reduction, type_name
from ckptwrap.agents.python.blocks import Blocks

Reducer = Callable[["Pickler", Any], Reduction]
_Reducer = TypeVar("_Reducer", bound=Reducer)

_REDUCERS: dict[str, Reducer] = {}
_NEVER_SHARED: set[Reducer] = set()
_SYS_OBJECTS = ("flags", "float_info", "version_info", "implementation", "argv", "path", "modules")


def reduces(*kinds: str, may_be_shared: bool = True) -> Callable[[_Reducer], _Reducer]:
    """Registers a reducer for types named PACKAGE.CLASS, and for their subclasses.

    If it `may_be_shared`, an object that a library's module holds is saved by its name there.
    """

    def register(reducer: _Reducer) -> _Reducer:
        _REDUCERS.update(dict.fromkeys(kinds, reducer))
        if not may_be_shared:
            _NEVER_SHARED.add(reducer)
        return reducer

    return register


def package_of(thing: Any) -> str:
    return str(getattr(thing, "__module__", "")).partition(".")[0]


def key_of(kind: type) -> str:
    return f"{package_of(kind)}.{kind.__name__}"


def is_users_class(kind: type) -> bool:
    module = sys.modules.get(kind.__module__) if isinstance(kind.__module__, str) else None
    return module is not None and origins.is_users(vars(module))


def look_up(module: str, path: str, expected: str = "") -> Any:
    value: Any = importlib.import_module(module)
    for name in filter(None, path.split(".")):
        value = getattr(value, name)
    if expected and type_name(type(value)) != expected:
        raise LookupError(f"{module}.{path} is not yet a {expected} in a new process")
    return value


class Shared:
    """The objects that libraries' modules hold, such as sentinels and global generators."""

    def __init__(self) -> None:
        self._places: dict[int, tuple[str, str]] = {}
        self._module_count = 0
        self.assigned: set[int] = set()  # what the script put there itself

    def refresh(self) -> None:
        if self._module_count == len(sys.modules):
            return
        self._module_count, self._places = len(sys.modules), {}
        for name in _SYS_OBJECTS:
            self._places[id(getattr(sys, name))] = "sys", name
        skipped = {"sys", "__mp_main__", *origins.user_modules()}
        for name, module in list(sys.modules.items()):
            if name not in skipped and not name.startswith("ckptwrap"):
                for key, value in list(origins.content(module).items()):
                    self._places.setdefault(id(value), (name, key))

    def find(self, value: Any) -> Call | None:
        address = id(value)
        module, name = self._places.get(address, ("", ""))
        if not module or address in self.assigned:
            return None
        if origins.content(sys.modules.get(module)).get(name) is not value:
            return None
        return Call(look_up, module, name, type_name(type(value)))


def _count_sole_owner() -> int:
    owner = Shared()
    content = owner.__dict__
    return sys.getrefcount(content)


SOLE_OWNER = _count_sole_owner()  # the count of a dict that only its object and one variable hold


class Pickler(pickle.Pickler):
    """Each `dump` adds a pickle to the stream. They share objects, and are loaded in turn."""

    def __init__(self, shared: Shared, flat: bool) -> None:
        self.stream = io.BytesIO()
        super().__init__(self.stream, 5)
        self.shared = shared
        self.flat = flat  # objects are filled in later, one by one, however deeply they link
        self.later: deque[Call] = deque()
        self.blocks = Blocks()
        self.open_paths: set[str] = set()
        self.plain: dict[type, tuple[type]] = {}  # classes whose objects are only their __dict__
        self._tokens: dict[Any, tuple[Any, Any]] = {}
        self._reducers: dict[type, Reducer] = {Call: lambda _, call: call.reduction}

    def substitute(self, pairs: list[tuple[Any, Call]]) -> None:
        """From now on each object pickles as its Call. This works for plain dicts and lists too."""
        self.dump([call for _, call in pairs])
        memo = self.memo.copy()
        for value, call in pairs:
            if id(value) not in memo:
                memo[id(value)] = memo.pop(id(call))[0], value
        self.memo = memo

    def once(self, key: Any, keeper: Any, make: Callable[[], Call]) -> Call:
        """One Call for each key, and so one object after loading. `keeper` keeps the key valid."""
        if key not in self._tokens:
            self._tokens[key] = make(), keeper
        return self._tokens[key][0]  # type: ignore[no-any-return]

    def finish(self) -> None:
        while self.later:
            batch = list(self.later)
            self.later.clear()
            self.dump(batch)

    def reducer_override(self, value: Any) -> Reduction:
        kind = type(value)
        if arguments := self.plain.get(kind):  # this runs for each object, so it is spelled out
            content = value.__dict__
            if sys.getrefcount(content) <= SOLE_OWNER:
                return copyreg.__newobj__, arguments, content  # type: ignore[attr-defined]
        return (self._reducers.get(kind) or self._choose(kind))(self, value)

    def _choose(self, kind: type) -> Reducer:
        is_users = is_users_class(kind)
        keys = (key_of(base) for base in kind.__mro__ if not is_users_class(base))
        chosen = next(filter(None, map(_REDUCERS.get, keys)))
        if is_users or chosen in _NEVER_SHARED:
            self._reducers[kind] = chosen
        else:

            def by_name_if_shared(pickler: Pickler, value: Any) -> Reduction:
                call = pickler.shared.find(value)
                return call.reduction if call else chosen(pickler, value)

            self._reducers[kind] = by_name_if_shared
        return self._reducers[kind]


class FloatPickler(Pickler):
    """Pickle makes each float anew, but `x is numpy.nan` and `nan in values` go by identity."""

    def persistent_id(self, value: Any) -> Call | None:
        if type(value) is not float or value - value == 0:
            return None
        return self.once(("float", id(value)), value, lambda: self._reference(value))

    def _reference(self, value: float) -> Call:
        return self.shared.find(value) or Call(marshal.loads, marshal.dumps(value))


class Unpickler(pickle.Unpickler):
    def persistent_load(self, value: Any) -> Any:
        return value
