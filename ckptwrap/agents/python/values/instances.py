"""Ordinary objects.

A class's own pickling methods are passed over where that can be done: they are written for storing
results, and may drop a cache or a generator that the run depends on.
"""

from __future__ import annotations

import collections
import copyreg
import ctypes
import enum
import sys
from collections.abc import Iterator
from functools import cache
from types import MemberDescriptorType, SimpleNamespace, TracebackType
from typing import Any

from ckptwrap.agents.python import reading
from ckptwrap.agents.python.basics import Call, Reduction, staged
from ckptwrap.agents.python.interpreter import memory
from ckptwrap.agents.python.pickler import SOLE_OWNER, Pickler, is_users_class, key_of, reduces
from ckptwrap.agents.python.values.definitions import namespace_of

_PICKLING_HOOKS = {"__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__getnewargs__"}
_OTHER_HOOKS = {"__new__", "__getattr__", "__getattribute__", "__slots__", "__hash__"}
_IMMUTABLE = (int, float, complex, str, bytes, tuple, frozenset)
_FILLERS: dict[type, tuple[Any, Any]] = {
    list: (list.copy, list.extend),
    set: (lambda value: list(set.__iter__(value)), set.update),
    collections.OrderedDict: (
        lambda value: list(collections.OrderedDict.items(value)),
        lambda value, items: [collections.OrderedDict.__setitem__(value, *x) for x in items],
    ),
    collections.defaultdict: (
        lambda value: (value.default_factory, list(dict.items(value))),
        lambda value, content: collections.defaultdict.__init__(value, *content),
    ),
    collections.deque: (
        lambda value: (list(collections.deque.__iter__(value)), value.maxlen),
        lambda value, content: collections.deque.__init__(value, *content),
    ),
    SimpleNamespace: (lambda _: None, None),
    dict: (lambda value: list(dict.items(value)), dict.update),
}


class _Way(enum.Enum):
    USUAL = enum.auto()  # pickle does it right, and fast
    EXACT = enum.auto()
    ITS_OWN = enum.auto()


@cache
def _way(kind: Any) -> _Way:
    bases = [base for base in kind.__mro__ if base is not object and base is not _core(kind)]
    foreign = (x for x in bases if not is_users_class(x) and x not in (dict, collections.Counter))
    libraries = {name for base in foreign for name in vars(base)}
    if issubclass(kind, enum.Enum):
        return _Way.EXACT if is_users_class(kind) else _Way.ITS_OWN
    if not is_users_class(kind):
        if _core(kind) in _IMMUTABLE and "__new__" in libraries and not libraries & _PICKLING_HOOKS:
            return _Way.EXACT  # its __new__ may want other arguments than pickle gives it
        is_plain = _core(kind) is object and not libraries & _PICKLING_HOOKS and kind.__dictoffset__
        if not is_plain or kind in copyreg.dispatch_table:
            return _Way.ITS_OWN
        return _Way.EXACT if libraries & {"__getattr__", "__getattribute__"} else _Way.USUAL
    if _core(kind) is None or (libraries & _PICKLING_HOOKS and not issubclass(kind, tuple)):
        return _Way.ITS_OWN
    hooks = {name for base in bases for name, value in vars(base).items() if value is not None}
    is_plain = _core(kind) is object and not hooks & (_PICKLING_HOOKS | _OTHER_HOOKS)
    return _Way.USUAL if is_plain else _Way.EXACT


@cache
def _core(kind: Any) -> Any:
    """The built-in type that holds its content, or None if that is some other compiled type."""
    if issubclass(kind, collections.OrderedDict):
        return collections.OrderedDict
    if not is_python_class(kind):
        return kind if kind in (object, *_IMMUTABLE, *_FILLERS) else None
    return _core(kind.__base__)


def is_python_class(kind: Any) -> bool:
    return memory.word(id(kind) + _DEALLOCATOR).value == _PYTHON_DEALLOCATOR and (
        kind.__base__ is not None
        and kind.__basicsize__ - kind.__base__.__basicsize__ <= _room_for_slots(kind)
    )


def _room_for_slots(kind: Any) -> int:
    own = vars(kind)
    slots = len(own["__slots__"]) if "__slots__" in own else 0
    return memory.WORD * (slots + ("__dict__" in own) + ("__weakref__" in own))


_DEALLOCATOR = 48  # tp_dealloc, which all classes made by a class statement share
_PYTHON_DEALLOCATOR = memory.word(id(Call) + _DEALLOCATOR).value


@reduces("builtins.object")
def _instance(pickler: Pickler, value: Any) -> Reduction:
    kind: Any = type(value)
    way = _way(kind)
    if way is _Way.USUAL:
        content = value.__dict__
        # Someone else holds that very dict after `settings = vars(arguments)`.
        if not pickler.flat and sys.getrefcount(content) <= SOLE_OWNER:
            if is_users_class(kind):
                pickler.plain[kind] = (kind,)
            return NotImplemented
    return its_own(pickler, value) if way is _Way.ITS_OWN else exactly(pickler, value)


def its_own(pickler: Pickler, value: Any) -> Reduction:
    """By its class's own method, and then the attributes that the script has added."""
    kind: Any = type(value)
    if not kind.__dictoffset__ or kind in copyreg.dispatch_table or issubclass(kind, enum.Enum):
        return NotImplemented
    content = object.__getattribute__(value, "__dict__")
    reduction = value.__reduce_ex__(5)
    if content and not isinstance(reduction, str):
        state = reduction[2] if len(reduction) > 2 else None
        is_whole = is_users_class(kind) and state is None
        added = {n: x for n, x in content.items() if is_whole or n in reading.assigned_attributes()}
        if added and state is not content:
            pickler.later.append(Call(_top_up, value, added))
    return reduction


def _top_up(value: Any, attributes: dict[str, Any]) -> None:
    object.__getattribute__(value, "__dict__").update(attributes)


@cache
def _slots(kind: Any) -> list[Any]:
    owners = (base for base in kind.__mro__ if "__slots__" in vars(base))
    return [x for base in owners for x in vars(base).values() if type(x) is MemberDescriptorType]


def _slot_values(kind: Any, value: Any) -> Iterator[tuple[Any, Any]]:
    for slot in _slots(kind):
        try:
            yield slot, slot.__get__(value)
        except AttributeError:
            continue


def _is_constant(value: Any) -> bool:
    """Whether it is sure to lead to no object that could lead back."""
    if isinstance(value, (tuple, frozenset)) or type(value) is list:
        return all(map(_is_constant, value))
    if getattr(getattr(type(value), "__dataclass_params__", None), "frozen", False):
        return all(_is_constant(getattr(value, name, None)) for name in value.__dataclass_fields__)
    if isinstance(value, enum.Enum) or key_of(type(value)) in ("numpy.int64", "numpy.float64"):
        return True
    return value is None or type(value) in (bool, *_IMMUTABLE)


def exactly(
    pickler: Pickler, value: Any, make: Call | None = None, without: tuple[str, ...] = ()
) -> Reduction:
    """Its attributes and content as they are, with none of its class's code run on loading."""
    kind: Any = type(value)
    core = _core(kind)
    content = object.__getattribute__(value, "__dict__") if kind.__dictoffset__ else None
    slots = [each for each in _slot_values(kind, value) if each[0].__name__ not in without]
    arguments: tuple[Any, ...] = ()
    if core in _IMMUTABLE:
        arguments = (list(frozenset.__iter__(value)),) if core is frozenset else ()
        arguments = arguments or core.__getnewargs__(value)
    # Within a cycle it can be put in a set before it is whole, so its constants come first.
    early: tuple[Any, ...] = ()
    if kind.__hash__ not in (None, object.__hash__):
        constants = {name: x for name, x in (content or {}).items() if _is_constant(x)}
        if issubclass(kind, enum.Enum):  # a member's constants could lead back to it
            constants = {"_name_": value._name_}
        early = constants or None, [each for each in slots if _is_constant(each[1])]
    make = make or Call(_new, core, kind, arguments, *early)
    items = _FILLERS[core][0](value) if core in _FILLERS else None
    if pickler.flat and not without and not issubclass(kind, enum.Enum):
        pickler.later.append(Call(_fill, value, content, slots, items))
        return make.reduction
    return staged(make, _fill, content, slots, items)


def _new(core: Any, kind: type, arguments: tuple[Any, ...], *early: Any) -> Any:
    value = core.__new__(kind, *arguments)
    if early:
        _fill(value, *early)
    return value


_set_dict = memory.c_function(
    "PyObject_GenericSetDict", ctypes.c_int, ctypes.py_object, ctypes.py_object, ctypes.c_void_p
)


def _fill(value: Any, content: Any, slots: list[tuple[Any, Any]], items: Any = None) -> None:
    if content is not None:
        try:
            object.__setattr__(value, "__dict__", content)
        except (TypeError, AttributeError):  # a compiled base class stands in the way
            _set_dict(ctypes.py_object(value), ctypes.py_object(content), None)
    for slot, each in slots:
        slot.__set__(value, each)
    if items:
        kind: Any = type(value)
        _FILLERS[_core(kind)][1](value, items)


@reduces("builtins.BaseException")
def _exception(_: Pickler, error: BaseException) -> Reduction:
    kind: Any = type(error)
    core: Any = next(base for base in kind.__mro__ if base.__module__ == "builtins")
    _, arguments, *state = core.__reduce__(error)
    links = ("args", "__traceback__", "__context__", "__cause__", "__suppress_context__")
    fields = {**((state and state[0]) or {}), **{name: getattr(error, name) for name in links}}
    fields |= {slot.__name__: each for slot, each in _slot_values(kind, error)}
    if isinstance(error, (NameError, AttributeError)) and hasattr(error, "name"):
        fields["name"] = error.name
    return staged(Call(_new_exception, core, kind, arguments), _fill_exception, fields)


def _new_exception(core: Any, kind: type, arguments: tuple[Any, ...]) -> Any:
    error = core.__new__(kind, *arguments)
    core.__init__(error, *arguments)
    return error


def _fill_exception(error: BaseException, fields: dict[str, Any]) -> None:
    for name, value in fields.items():
        BaseException.__setattr__(error, name, value)


@reduces("builtins.traceback", may_be_shared=False)
def _traceback(pickler: Pickler, entry: TracebackType) -> Reduction:
    """It prints as before, but its frames have no variables."""
    frame = entry.tb_frame
    place = frame.f_code, namespace_of(pickler, frame.f_globals), entry.tb_lasti, entry.tb_lineno
    return _new_traceback, (entry.tb_next, *place)


def _new_traceback(rest: Any, code: Any, namespace: Any, position: int, line: int) -> TracebackType:
    pointer, thing = ctypes.c_void_p, ctypes.py_object
    thread = memory.c_function("PyThreadState_Get", pointer)()
    new_frame = memory.c_function("PyFrame_New", thing, pointer, thing, thing, pointer)
    return TracebackType(rest, new_frame(thread, code, namespace, None), position, line)
