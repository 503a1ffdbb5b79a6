"""Locks, weak references, and handles on things outside the process."""

from __future__ import annotations

import _thread
import logging
import re
import weakref
from typing import Any, Callable

from ckptwrap.agents.python.basics import Blocked, Call, Reduction, staged, type_name
from ckptwrap.agents.python.interpreter import memory
from ckptwrap.agents.python.pickler import Pickler, key_of, reduces
from ckptwrap.agents.python.values.instances import exactly

_WEAK_TARGET = 16  # in PyWeakReference
_HARMLESS = ("close", "join", "shutdown", "terminate", "is_alive", "flush")


class Spent:
    """Stands for something that was closed. Any real use fails, as it would have."""

    closed = True

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> Any:
        if name in _HARMLESS:
            return bool
        raise AttributeError(f"this {vars(self).get('_name')} was closed before the job resumed")

    def __reduce__(self) -> Reduction:
        return Spent, (self._name,), vars(self)


def spent(value: Any, keep: tuple[str, ...] = ()) -> Reduction:
    public = {name: getattr(value, name) for name in keep}
    return Spent, (type_name(type(value)),), public


def _is_closed_database(connection: Any) -> bool:
    try:
        return connection.total_changes < 0 or not connection.cursor()
    except Exception:
        return True


_IS_OVER: dict[str, Callable[[Any], bool]] = {
    "sqlite3.Connection": _is_closed_database,
    "sqlite3.Cursor": lambda cursor: _is_closed_database(cursor.connection),
    "h5py.HLObject": lambda item: not item,
    "netCDF4.Dataset": lambda file: not file.isopen(),
    "socket.socket": lambda socket: socket.fileno() < 0,
    "multiprocessing.Pool": lambda pool: pool._state != "RUN" and not pool._cache,
    "multiprocessing.BaseProcess": lambda process: process._closed or process.exitcode is not None,
    "concurrent.ThreadPoolExecutor": lambda pool: pool._shutdown,
    "concurrent.ProcessPoolExecutor": lambda pool: pool._shutdown_thread,
    "threading.Thread": lambda thread: thread.ident is not None and not thread.is_alive(),
    "tarfile.TarFile": lambda archive: archive.closed,
    "numpy.nditer": lambda iterator: iterator.finished,
    "mmap.mmap": lambda mapping: mapping.closed,
    "ctypes.CDLL": lambda _: False,
}
_STILL_READABLE = ("name", "exitcode")


@reduces(*_IS_OVER)
def _handle(_: Pickler, value: Any) -> Reduction:
    key = next(key for key in map(key_of, type(value).__mro__) if key in _IS_OVER)
    if not _IS_OVER[key](value):
        raise Blocked(f"a {type_name(type(value))} that is in use")
    if key not in ("threading.Thread", "multiprocessing.BaseProcess"):
        return spent(value)
    results = (name for name in vars(value) if not name.startswith("_"))
    has_status = key != "threading.Thread" and not value._closed
    return spent(value, (*results, *_STILL_READABLE[: 1 + has_status]))


@reduces("_thread.lock")
def _lock(_: Pickler, lock: Any) -> Reduction:
    return _new_lock, (_thread.allocate_lock, int(lock.locked()))


@reduces("_thread.RLock")
def _reentrant_lock(_: Pickler, lock: Any) -> Reduction:
    return _new_lock, (type(lock), int(re.findall(r"count=(\d+)", repr(lock))[0]))


def _new_lock(make: Callable[[], Any], count: int) -> Any:
    lock = make()
    for _ in range(count):
        lock.acquire()
    return lock


@reduces("_thread._local")
def _thread_local(_: Pickler, local: Any) -> Reduction:
    return staged(Call(type(local)), _update_attributes, dict(vars(local)))


def _update_attributes(target: Any, values: dict[str, Any]) -> None:
    vars(target).update(values)


@reduces("builtins.weakref", "weakref.ReferenceType")
def _weak_reference(_: Pickler, reference: Any) -> Reduction:
    target = reference()
    kind = weakref.WeakMethod if isinstance(reference, weakref.WeakMethod) else weakref.ref
    if target is None:
        return weakref.ref, (set(),)
    return kind, (target, reference.__callback__ if kind is weakref.ref else None)


@reduces(
    *("builtins.weakproxy", "builtins.weakcallableproxy"),
    *("weakref.ProxyType", "weakref.CallableProxyType"),
)
def _weak_proxy(_: Pickler, proxy: Any) -> Reduction:
    target = memory.peek(id(proxy) + _WEAK_TARGET)
    return weakref.proxy, (set() if target is None else target,)


@reduces("weakref.WeakKeyDictionary", "weakref.WeakValueDictionary", "_weakrefset.WeakSet")
def _weak_container(pickler: Pickler, container: Any) -> Reduction:
    content = list(container.items() if hasattr(container, "items") else container)
    pickler.later.append(Call(type(container).update, container, content))
    return type(container), ()


@reduces("weakref.finalize")
def _finaliser(pickler: Pickler, finaliser: Any) -> Reduction:
    if parts := finaliser.peek():
        pickler.later.append(Call(_arm_finaliser, finaliser, *parts))
    return object.__new__, (weakref.finalize,)


def _arm_finaliser(finaliser: Any, target: Any, action: Any, arguments: Any, keywords: Any) -> None:
    finaliser.__init__(target, action, *arguments, **keywords)


@reduces("logging.Handler")
def _log_handler(pickler: Pickler, handler: Any) -> Reduction:
    pickler.later.append(Call(logging._addHandlerRef, handler))  # type: ignore[attr-defined]
    return exactly(pickler, handler)


@reduces("_struct.Struct")
def _struct(_: Pickler, layout: Any) -> Reduction:
    return type(layout), (layout.format,)


@reduces("builtins.super")
def _super(_: Pickler, proxy: Any) -> Reduction:
    return super, (proxy.__thisclass__, proxy.__self__)


@reduces("random.Random")
def _random(_: Pickler, generator: Any) -> Reduction:
    """With the attributes of a subclass, which its own pickling drops."""
    core: Any = type(generator).__mro__[-2]
    return staged(
        Call(core.__new__, type(generator)), _seed, core, core.getstate(generator), vars(generator)
    )


def _seed(generator: Any, core: Any, state: Any, attributes: dict[str, Any]) -> None:
    core.setstate(generator, state)
    vars(generator).update(attributes)
