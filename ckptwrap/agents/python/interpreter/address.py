"""`id` without its audit event, which would double the time of `copy.deepcopy`."""

from __future__ import annotations

import ctypes
from typing import Any

from ckptwrap.agents.python.interpreter import memory

_NO_ARGUMENTS = 4


class _Method(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


# As a method of `object`, this C function is handed the object's address, and returns it.
_definition = _Method(
    b"id", ctypes.cast(ctypes.pythonapi.PyLong_FromVoidPtr, ctypes.c_void_p), _NO_ARGUMENTS
)
_new_method = memory.c_function(
    "PyDescr_NewMethod", ctypes.py_object, ctypes.py_object, ctypes.c_void_p
)
quiet_id: Any = _new_method(object, ctypes.addressof(_definition))
memory.hold(_definition)  # it must outlast Python's shutdown
