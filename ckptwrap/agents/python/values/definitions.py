"""Modules, classes and functions. The user's are saved whole, so that no set-up runs twice."""

from __future__ import annotations

import abc
import copyreg
import functools
import gc
import marshal
import sys
import typing
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

from ckptwrap.agents.python import origins
from ckptwrap.agents.python.basics import Blocked, Call, Reduction, first, staged, type_name
from ckptwrap.agents.python.interpreter import caches, sets
from ckptwrap.agents.python.pickler import Pickler, is_users_class, look_up, package_of, reduces

_HEAP_TYPE = 1 << 9
_PLAIN_METACLASSES = {"builtins", "abc", "enum", "typing"}
_MADE_BY_TYPE = ("member_descriptor", "getset_descriptor")
_AT_CREATION = ("__module__", "__slots__", "__orig_bases__")
_FUNCTION_FIELDS = ("__name__", "__qualname__", "__module__", "__doc__", "__defaults__")


def _by_name(pickler: Pickler, value: Any) -> Reduction | None:
    """How to find a library's own class or function again, if that can be done."""
    found: Any = sys.modules.get(getattr(value, "__module__", None) or "")
    if found is None or not origins.is_users(vars(found)):
        for name in getattr(value, "__qualname__", "").split("."):
            found = getattr(found, name, None)
        if found is value:
            return NotImplemented
        if call := pickler.shared.find(value):
            return call.reduction
    return None


@reduces("builtins.module", may_be_shared=False)
def _module(pickler: Pickler, module: ModuleType) -> Reduction:
    name, content = module.__name__, vars(module)
    if sys.modules.get(name) is module:
        return look_up, (name, "")
    if call := pickler.shared.find(module):
        return call.reduction
    if any(getattr(each, "__globals__", None) is content for each in content.values()):
        raise Blocked(f"the module {name}, which was not imported", "Put it in sys.modules")
    return ModuleType, (name,), dict(content)


def namespace_of(pickler: Pickler, namespace: dict[str, Any]) -> Any:
    module = sys.modules.get(namespace.get("__name__", ""))
    if module is None or vars(module) is not namespace:
        return namespace
    return pickler.once(module, module, lambda: Call(vars, module))


def _frozen_constants(code: CodeType) -> Iterator[frozenset[Any]]:
    for each in code.co_consts:
        if type(each) is frozenset:
            yield each
        elif type(each) is CodeType:
            yield from _frozen_constants(each)


def constant_order(code: CodeType) -> list[Any]:
    return list(map(sets.arrangement, _frozen_constants(code)))


def order_constants(code: CodeType, order: list[Any]) -> None:
    for constant, arrangement in zip(_frozen_constants(code), order):
        sets.rearrange(constant, *arrangement)


@reduces("builtins.code", may_be_shared=False)
def _code(_: Pickler, code: CodeType) -> Reduction:
    return _load_code, (marshal.dumps(code), code.co_filename, constant_order(code))


def _load_code(data: bytes, path: str, order: list[Any]) -> CodeType:
    def moved(code: CodeType) -> CodeType:
        constants = tuple(moved(x) if type(x) is CodeType else x for x in code.co_consts)
        return code.replace(co_filename=path, co_consts=constants)

    code: CodeType = marshal.loads(data)
    code = code if code.co_filename == path else moved(code)
    order_constants(code, order)
    return code


@reduces("builtins.function", may_be_shared=False)
def _function(pickler: Pickler, function: FunctionType) -> Reduction:
    if not origins.is_users(function.__globals__) and (found := _by_name(pickler, function)):
        return found
    names: tuple[str, ...] = (*_FUNCTION_FIELDS, "__kwdefaults__", "__annotations__", "__dict__")
    names += ("__type_params__",) * hasattr(function, "__type_params__")
    namespace = namespace_of(pickler, function.__globals__)
    make = Call(_new_function, function.__code__, namespace, function.__closure__)
    return staged(make, _set_attributes, {name: getattr(function, name) for name in names})


def _new_function(code: CodeType, namespace: dict[str, Any], cells: Any) -> FunctionType:
    return FunctionType(code, namespace, None, None, cells)


def _set_attributes(target: Any, values: dict[str, Any]) -> None:
    for name, value in values.items():
        (type.__setattr__ if isinstance(target, type) else setattr)(target, name, value)


@reduces("builtins.cell", may_be_shared=False)
def _cell(_: Pickler, cell: CellType) -> Reduction:
    try:
        return staged(Call(_new_cell), setattr, "cell_contents", cell.cell_contents)
    except ValueError:
        return _new_cell, ()


def _new_cell() -> CellType:
    return CellType()


@reduces("builtins.type", may_be_shared=False)
def _class(pickler: Pickler, kind: type) -> Reduction:
    if not is_users_class(kind) and (found := _by_name(pickler, kind)):
        return found
    if not kind.__flags__ & _HEAP_TYPE or type(kind) in copyreg.dispatch_table:
        return NotImplemented
    for meta in type(kind).__mro__:
        if not is_users_class(meta) and package_of(meta) not in _PLAIN_METACLASSES:
            if type_name(meta) == "torch.autograd.function.FunctionMeta":
                break
            raise Blocked(
                f"the class {kind.__name__}, which {package_of(meta)} builds in its own way",
                "Move the class into an installed package",
            )
    own = {
        name: value
        for name, value in vars(kind).items()
        if name not in ("_abc_impl", "_backward_cls")
        and not (type(value).__name__ in _MADE_BY_TYPE and value.__objclass__ is kind)
    }
    start = {name: own.pop(name) for name in _AT_CREATION if name in own}
    # It has run for each subclass already, and must not run again as they are loaded.
    if "__init_subclass__" in own:
        hook = {"__init_subclass__": own.pop("__init_subclass__")}
        pickler.later.append(Call(_set_attributes, kind, hook))
    if isinstance(kind, abc.ABCMeta):
        registered = (each() for each in abc._get_dump(kind)[0])  # type: ignore[attr-defined]
        pickler.later.extend(Call(abc.ABCMeta.register, kind, each) for each in registered if each)
    # Methods come first, as the data may hold instances that need them to be hashed.
    methods = {name: x for name, x in own.items() if hasattr(type(x), "__get__") or x is None}
    start["__qualname__"] = kind.__qualname__
    make = Call(_new_class, type(kind), kind.__name__, kind.__bases__, start)
    return staged(make, first, Call(_set_attributes, kind, methods), Call(_fill_class, kind, own))


def _new_class(meta: Any, name: str, bases: tuple[type, ...], start: dict[str, Any]) -> Any:
    """The user's metaclass has done its work once, and is not run again."""
    if package_of(meta) == "torch":
        return meta(name, bases, start)
    return (abc.ABCMeta if issubclass(meta, abc.ABCMeta) else type).__new__(
        meta, name, bases, start
    )


def _fill_class(kind: type, values: dict[str, Any]) -> None:
    for name, value in values.items():
        if name in vars(kind) and name != "__doc__":  # so that their order is the original one
            type.__delattr__(kind, name)
        type.__setattr__(kind, name, value)


@reduces("builtins.method")
def _method(_: Pickler, method: MethodType) -> Reduction:
    return MethodType, (method.__func__, method.__self__)


@reduces("builtins.staticmethod", "builtins.classmethod")
def _method_wrapper(_: Pickler, wrapper: Any) -> Reduction:
    return type(wrapper), (wrapper.__func__,), vars(wrapper) or None


@reduces("builtins.property")
def _property(_: Pickler, value: property) -> Reduction:
    parts = type(value), value.fget, value.fset, value.fdel, value.__doc__
    return _new_property, parts, getattr(value, "__dict__", None) or None


def _new_property(kind: type[property], *parts: Any) -> property:
    value = property.__new__(kind)
    property.__init__(value, *parts)
    return value


@reduces("builtins.mappingproxy")
def _mapping_proxy(_: Pickler, proxy: Any) -> Reduction:
    return MappingProxyType, tuple(gc.get_referents(proxy))


@reduces("typing.TypeVar")
def _type_variable(_: Pickler, value: Any) -> Reduction:
    traits = {
        name: getattr(value, f"__{name}__") for name in ("bound", "covariant", "contravariant")
    }
    return functools.partial(typing.TypeVar, **traits), (value.__name__, *value.__constraints__)


@reduces("typing.NewType")
def _new_type(_: Pickler, value: Any) -> Reduction:
    return typing.NewType, (value.__name__, value.__supertype__), vars(value)


@reduces("typing.TypeAliasType")
def _type_alias(_: Pickler, alias: Any) -> Reduction:
    kind: Any = type(alias)
    make = functools.partial(kind, type_params=alias.__type_params__)
    return make, (alias.__name__, alias.__value__)


@reduces("functools._lru_cache_wrapper", may_be_shared=False)
def _cached_function(pickler: Pickler, wrapper: Any) -> Reduction:
    if found := _by_name(pickler, wrapper):
        return found
    pickler.later.append(Call(caches.refill, wrapper, *caches.content(wrapper)))
    traits = wrapper.cache_parameters()
    make = Call(_new_cached_function, traits["maxsize"], traits["typed"])
    return staged(make, _set_attributes, dict(vars(wrapper)))


def _new_cached_function(limit: int | None, typed: bool) -> Any:
    return functools.lru_cache(limit, typed)(first)
