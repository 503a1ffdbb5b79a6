"""Fields of the interpreter's own structures, by address."""

from __future__ import annotations

import ctypes
from typing import Any

from ckptwrap.agents.python.basics import Empty

WORD = 8

word = ctypes.c_ssize_t.from_address
integer = ctypes.c_int.from_address
byte = ctypes.c_byte.from_address


def c_function(name: str, result: Any, *arguments: Any) -> Any:
    """A function of the C API. The script may use ctypes.pythonapi too, so that is left alone."""
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


hold = c_function("Py_IncRef", None, ctypes.py_object)
_release = c_function("Py_DecRef", None, ctypes.c_void_p)


def peek(address: int) -> Any:
    """The object that a field points at."""
    return ctypes.py_object.from_address(address).value if word(address).value else Empty


def fill(address: int, value: Any) -> None:
    """Point a field that owns nothing at an object."""
    if value is not Empty:
        hold(value)
    word(address).value = 0 if value is Empty else id(value)


def replace(address: int, value: Any) -> None:
    old = word(address).value
    fill(address, value)
    _release(old)
