"""What a text file has read ahead. While it is being looped over, `tell` refuses to say."""

from __future__ import annotations

import io
from typing import Any

from ckptwrap.agents.python.basics import Empty
from ckptwrap.agents.python.interpreter import memory
from ckptwrap.agents.python.interpreter.memory import byte, word

# Offsets in the C structure of a TextIOWrapper.
_DECODER, _NEWLINE, _TELLING, _DECODED, _USED, _UNWRITTEN, _SNAPSHOT = (
    56,
    64,
    95,
    120,
    128,
    136,
    152,
)


def newline(file: io.TextIOWrapper) -> str | None:
    value = memory.peek(id(file) + _NEWLINE)
    return None if value is Empty else value


def has_unwritten(file: io.TextIOWrapper) -> bool:
    return bool(word(id(file) + _UNWRITTEN).value)


def reading_state(file: io.TextIOWrapper) -> tuple[Any, ...]:
    address = id(file)
    decoder = memory.peek(address + _DECODER)
    return (
        None if decoder is Empty else decoder.getstate(),
        memory.peek(address + _DECODED),
        memory.peek(address + _SNAPSHOT),
        word(address + _USED).value,
        byte(address + _TELLING).value,
    )


def set_reading_state(file: io.TextIOWrapper, state: tuple[Any, ...]) -> io.TextIOWrapper:
    address = id(file)
    decoder, decoded, snapshot, word(address + _USED).value, telling = state
    byte(address + _TELLING).value = telling and file.seekable()
    if decoder:
        memory.peek(address + _DECODER).setstate(decoder)
    memory.replace(address + _DECODED, decoded)
    memory.replace(address + _SNAPSHOT, snapshot)
    return file


def is_as_expected() -> bool:
    file = io.TextIOWrapper(io.BytesIO(b"abc\nd"), "ascii")
    flags = [byte(id(file) + _TELLING).value, word(id(file) + _DECODED).value]
    next(file)
    flags += [byte(id(file) + _TELLING).value, word(id(file) + _USED).value]
    return flags == [1, 0, 0, 4]
