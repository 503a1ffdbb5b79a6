"""What a code object's value stack holds at each instruction."""

from __future__ import annotations

import dis
import sys
from bisect import bisect_right
from functools import cache
from types import CodeType
from typing import Any, NamedTuple

from ckptwrap.agents.python.basics import Empty

_NEVER_FALL_THROUGH = {
    *("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD"),
    *("JUMP_ABSOLUTE", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"),
}
_CALLS = {"CALL", "CALL_KW", "CALL_METHOD", "CALL_FUNCTION", "CALL_FUNCTION_KW", "CALL_FUNCTION_EX"}
_CALL_PREFIXES = ("KW_NAMES", "PRECALL")  # they leave state outside the frame
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_VERSION = sys.version_info[:2]


class Operation(NamedTuple):
    offset: int  # of its first EXTENDED_ARG, if it has any
    name: str
    argument: Any
    depth: int  # of the stack before it


class CallSite(NamedTuple):
    """How to make a call again, with another function and with None for each argument."""

    entry: int  # the offset to run from
    base: int  # how many values lie under the callable
    before: list[Any]  # what goes under the function
    after: list[Any]


class Listing:
    def __init__(self, code: CodeType) -> None:
        bytecode = dis.Bytecode(code)
        instructions = list(bytecode)
        depths = _depths(instructions, getattr(bytecode, "exception_entries", ()))
        self.operations: list[Operation] = []
        start = None
        for each in instructions:
            start = each.offset if start is None else start
            if each.opname != "EXTENDED_ARG":
                depth = depths.get(each.offset, -1)
                self.operations.append(Operation(start, each.opname, each.argval, depth))
                start = None
        self._offsets = [each.offset for each in self.operations]

    def _index(self, offset: int) -> int:
        return bisect_right(self._offsets, offset) - 1

    def at(self, offset: int) -> Operation:
        return self.operations[self._index(offset)]

    def can_start_at(self, offset: int) -> bool:
        index = self._index(offset)
        return (
            self._offsets[index] == offset
            and self.operations[index - 1].name not in _CALL_PREFIXES
            and self.operations[index].name not in ("RESUME", "GEN_START", "END_FOR")
        )

    def call_site(self, offset: int) -> CallSite | None:
        index = self._index(offset)
        call = self.operations[index]
        if call.name not in _CALLS:
            return None
        base = self.operations[index + 1].depth - 1
        index -= call.name.endswith("_KW")  # back to where it loads the keywords' names
        while self.operations[index - 1].name in _CALL_PREFIXES:
            index -= 1
        before: list[Any] = [Empty] * (call.name == "CALL_METHOD" or (3, 11) <= _VERSION < (3, 13))
        after: list[Any] = [Empty] * (_VERSION >= (3, 13))
        count = self.operations[index].depth - base - 1 - len(before) - len(after)
        after += [(), {}][:count] if call.name == "CALL_FUNCTION_EX" else [None] * count
        return CallSite(self._offsets[index], base, before, after)

    def final_return(self) -> Operation:
        returns: list[Operation] = [x for x in self.operations if x.name.startswith("RETURN_")]
        return returns[-1]

    def stores(self, name: str) -> bool:
        return any(
            each.name.startswith(("STORE_FAST", "STORE_DEREF", "DELETE_FAST"))
            and name in (each.argument if isinstance(each.argument, tuple) else (each.argument,))
            for each in self.operations
        )


listing = cache(Listing)


def _depths(instructions: list[dis.Instruction], handlers: Any) -> dict[int, int]:
    positions = {each.offset: index for index, each in enumerate(instructions)}
    pending = [(each.target, each.depth + each.lasti + 1) for each in handlers]
    pending.append((0, int(instructions[0].opname == "GEN_START")))
    depths: dict[int, int] = {}
    while pending:
        offset, depth = pending.pop()
        if offset in depths:
            continue
        depths[offset] = depth
        each = instructions[positions[offset]]
        if each.opcode in _JUMPS:
            pending.append(
                (each.argval, depth + dis.stack_effect(each.opcode, each.arg, jump=True))
            )
        if each.opname not in _NEVER_FALL_THROUGH:
            effect = dis.stack_effect(each.opcode, each.arg, jump=False)
            effect = 1 if each.opname == "RETURN_GENERATOR" else effect  # the value first sent
            pending.append((instructions[positions[offset] + 1].offset, depth + effect))
    return depths
