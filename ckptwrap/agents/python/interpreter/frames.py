"""A frame's variables, value stack and position, which Python itself does not show."""

from __future__ import annotations

import ctypes
import sys
from types import CellType, CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

from ckptwrap.agents.python.basics import Empty
from ckptwrap.agents.python.interpreter import memory
from ckptwrap.agents.python.interpreter.memory import WORD, byte, integer, word

GENERATOR = 0x20
_OPTIMIZED = 0x1
_BLOCK_BYTES = 12
_HANDLER_BLOCK = 257


class _Layout(NamedTuple):
    """Offsets in PyFrameObject, or from 3.11 on in _PyInterpreterFrame."""

    slots: int
    top: int
    position: int
    status: int  # of a generator; from 3.11 on it lies before the frame, in the generator
    block_count: int = 0
    blocks: int = 0
    previous: int = 0


_VERSION = sys.version_info[:2]
_LAYOUT = {
    (3, 9): _Layout(slots=360, top=72, position=104, status=116, block_count=112, blocks=120),
    (3, 10): _Layout(slots=352, top=80, position=96, status=108, block_count=104, blocks=112),
    (3, 11): _Layout(slots=72, top=64, position=56, status=-5, previous=48),
    (3, 12): _Layout(slots=72, top=64, position=56, status=-5, previous=8),
    (3, 13): _Layout(slots=72, top=64, position=56, status=-5, previous=8),
}[_VERSION]
_IS_OLD = _VERSION < (3, 11)
_INTERPRETER_FRAME = 24  # in PyFrameObject
_OLD_LOCALS = 56
_IS_ENTRY = 68  # in 3.11
_GENERATOR_EXCEPTION = -32


class Frame:
    """Its fields may be read while it is paused: traced, suspended, or waiting for a call."""

    def __init__(self, frame: FrameType) -> None:
        self.frame, self.code = frame, frame.f_code
        self.names = variable_names(self.code)
        self._address = id(frame) if _IS_OLD else word(id(frame) + _INTERPRETER_FRAME).value
        self._slots = self._address + _LAYOUT.slots
        self._stack = self._slots + WORD * len(self.names)
        self._instructions = id(self.code) + CodeType.__basicsize__

    def slots(self, depth: int) -> list[Any]:
        """Its variables, then that much of its stack."""
        return [memory.peek(self._slots + WORD * at) for at in range(len(self.names) + depth)]

    def on_stack(self, index: int) -> Any:
        return memory.peek(self._stack + WORD * index)

    @property
    def depth(self) -> int:
        """Meaningless while it waits for a call."""
        top = self._address + _LAYOUT.top
        if _VERSION == (3, 9):
            return (word(top).value - self._stack) // WORD
        return integer(top).value - (0 if _IS_OLD else len(self.names))

    @property
    def position(self) -> int:
        """In bytes, as `dis` counts them."""
        field = self._address + _LAYOUT.position
        if not _IS_OLD:
            return word(field).value - self._instructions
        return integer(field).value * (1 if _VERSION == (3, 9) else 2)

    @property
    def blocks(self) -> bytes:
        """The `try` and `with` blocks that it is in. From 3.11 on, its position says that."""
        count = integer(self._address + _LAYOUT.block_count).value if _IS_OLD else 0
        return ctypes.string_at(self._address + _LAYOUT.blocks, count * _BLOCK_BYTES)

    @property
    def status(self) -> int:
        return byte(self._address + _LAYOUT.status).value

    @status.setter
    def status(self, value: int) -> None:
        byte(self._address + _LAYOUT.status).value = value

    def overwrite(self, slots: list[Any], position: int, blocks: bytes) -> None:
        """The frame must be new, and this must be what a frame of its code really held."""
        for index, value in enumerate(slots):
            store = memory.replace if index < len(self.names) else memory.fill
            store(self._slots + WORD * index, value)
        top, field = self._address + _LAYOUT.top, self._address + _LAYOUT.position
        if _VERSION == (3, 9):
            word(top).value, integer(field).value = self._slots + WORD * len(slots), position
        elif _IS_OLD:
            integer(top).value, integer(field).value = len(slots) - len(self.names), position // 2
        else:
            integer(top).value, word(field).value = len(slots), self._instructions + position
        if _IS_OLD:
            integer(self._address + _LAYOUT.block_count).value = len(blocks) // _BLOCK_BYTES
            ctypes.memmove(self._address + _LAYOUT.blocks, blocks, len(blocks))
        self.drop_traced_locals()

    def drop_traced_locals(self) -> None:
        """Before 3.11, tracing copies the variables to a dict, keeps it, and copies it back."""
        if _IS_OLD and self.code.co_flags & _OPTIMIZED:
            memory.replace(self._address + _OLD_LOCALS, Empty)

    def is_suspended_in_handler(self) -> bool:
        if _IS_OLD:
            return _HANDLER_BLOCK in memoryview(self.blocks).cast("i")[::3]
        return word(self._address + _GENERATOR_EXCEPTION).value not in (0, id(None))

    def has_inlined_a_call(self) -> bool:
        """If so, it called Python code with no C between, and has given away the arguments."""
        return not _IS_OLD and integer(self._address + _LAYOUT.top).value >= 0

    def was_inlined_by(self, caller: Frame) -> bool:
        is_entry = _VERSION == (3, 11) and byte(self._address + _IS_ENTRY).value
        return word(self._address + _LAYOUT.previous).value == caller._address and not is_entry


def variable_names(code: CodeType) -> list[str]:
    cells = [name for name in code.co_cellvars if _IS_OLD or name not in code.co_varnames]
    return [*code.co_varnames, *cells, *code.co_freevars]


def blank_function(code: CodeType, namespace: dict[str, Any]) -> Any:
    """A function of that code, none of whose arguments is required."""
    cells = tuple(CellType() for _ in code.co_freevars)
    function = FunctionType(code, namespace, None, (None,) * code.co_argcount, cells)
    function.__kwdefaults__ = dict.fromkeys(code.co_varnames)
    return function


def set_handled_exception(error: BaseException) -> None:
    """Make it what `sys.exc_info` gives, and what a bare `raise` raises."""
    given = (ctypes.c_void_p * 3)()
    for index, each in enumerate((type(error), error, error.__traceback__)):
        memory.fill(ctypes.addressof(given) + WORD * index, Empty if each is None else each)
    memory.c_function("PyErr_SetExcInfo", None, *[ctypes.c_void_p] * 3)(*given)


def is_as_expected() -> bool:
    """Checks the layout on a frame whose content is known, following no pointer in it."""

    def probe(items: Any) -> Any:
        for item in items:  # noqa: UP028
            yield item

    items = iter([probe])
    generator = probe(items)
    next(generator)
    frame = Frame(generator.gi_frame)
    found = [word(frame._slots + WORD * index).value for index in range(3)]
    return (
        found == [id(items), id(probe), id(items)]
        and frame.depth == 1
        and 0 < frame.position < len(frame.code.co_code)
    )
