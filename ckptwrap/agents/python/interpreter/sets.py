"""The order of a set, which depends on its history and so is lost by pickling."""

from __future__ import annotations

import ctypes
from array import array
from typing import Any

from ckptwrap.agents.python.interpreter import memory
from ckptwrap.agents.python.interpreter.memory import WORD, word

_FILL, _MASK, _TABLE, _FINGER, _SMALL_TABLE = 16, 32, 40, 56, 64  # in PySetObject
_SMALL_SLOTS = 8
_REMOVED = -1  # the hash of a slot whose member has gone

_allocate = memory.c_function("PyMem_Malloc", ctypes.c_void_p, ctypes.c_size_t)
_free = memory.c_function("PyMem_Free", None, ctypes.c_void_p)


def _table(members: Any) -> array[int]:
    """Each slot is a pointer and a hash."""
    slots = word(id(members) + _MASK).value + 1
    return array("q", ctypes.string_at(word(id(members) + _TABLE).value, 2 * WORD * slots))


def _in_order(members: Any) -> list[Any]:
    return list((set if isinstance(members, set) else frozenset).__iter__(members))


def _find_tombstone() -> int:
    probe = {0}
    probe.remove(0)
    return _table(probe)[0]


_TOMBSTONE = _find_tombstone()


def arrangement(members: Any) -> tuple[list[Any], bytes, bytes, int]:
    table = _table(members)
    occupied = bytes(map(bool, table[::2]))
    hashes = array("q", (code for code, is_used in zip(table[1::2], occupied) if is_used))
    return _in_order(members), occupied, hashes.tobytes(), word(id(members) + _FINGER).value


def rearrange(members: Any, order: list[Any], occupied: bytes, codes: bytes, finger: int) -> None:
    """Put each member in its old slot, unless some hash is no longer what it was."""
    hashes = array("q", codes)
    own = {each: each for each in _in_order(members)}
    if list(map(hash, order)) != [code for code in hashes if code != _REMOVED] or not len(
        own
    ) == len(order) == sum(map(own.__contains__, order)):
        return
    table = array("q", bytes(2 * WORD * len(occupied)))
    pointers = (id(own[each]) for each in order)
    for slot, code in zip((at for at, is_used in enumerate(occupied) if is_used), hashes):
        table[2 * slot] = _TOMBSTONE if code == _REMOVED else next(pointers)
        table[2 * slot + 1] = code

    address, content = id(members), table.tobytes()
    old, small = word(address + _TABLE).value, address + _SMALL_TABLE
    new = small if len(occupied) == _SMALL_SLOTS else _allocate(len(content))
    if not new:
        raise MemoryError
    ctypes.memmove(new, content, len(content))
    fields = {_TABLE: new, _MASK: len(occupied) - 1, _FILL: len(hashes), _FINGER: finger}
    for offset, value in fields.items():
        word(address + offset).value = value
    if old != small:
        _free(old)
