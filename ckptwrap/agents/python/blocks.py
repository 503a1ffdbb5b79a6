"""The memory of arrays and tensors, which travels beside the pickle and is never copied into it."""

from __future__ import annotations

import ctypes
from bisect import bisect_right
from typing import Any, Callable, NamedTuple

from ckptwrap.agents.python.basics import Call
from ckptwrap.agents.python.interpreter import memory

_ALIGNMENT = 64  # kept, as it can decide the order in which a vector unit adds
_SMALL_BYTES = 1 << 16  # smaller blocks share a buffer, unless a variable names them
_POOL_BYTES = 16 << 20

Recipe = tuple[Callable[..., tuple[Any, int]], tuple[Any, ...]]  # makes an object and its address


class Block(NamedTuple):
    address: int
    length: int
    keeper: Any
    recipe: Recipe
    header: Callable[[], bytes] | None = None  # that makes its bytes a .npy file


class Buffer(NamedTuple):
    name: str
    parts: list[memoryview]
    keeper: Any = None  # of the memory under the parts


class Plan(NamedTuple):
    """How to make the blocks again."""

    recipes: list[Recipe]
    buffers: list[tuple[str, int, list[tuple[int, int]]]]  # name, header size, blocks and lengths
    loans: list[tuple[int, int, int]]  # block, offset, length


class Blocks:
    def __init__(self) -> None:
        self._blocks: list[Block] = []
        self._loans: list[tuple[int, int, Any]] = []
        self._names: dict[int, str] = {}
        self.variable = "", None  # that is being saved: its name and its value

    def own(self, block: Block) -> Call:
        """Loads as the object that the recipe makes, filled."""
        self._blocks.append(block)
        name, value = self.variable
        if block.length >= _SMALL_BYTES or (block.keeper is value and block.header):
            self._names[len(self._blocks) - 1] = name
        return Call(_owned, len(self._blocks) - 1)

    def borrow(self, address: int, length: int, keeper: Any) -> Call:
        """Loads as a buffer, shared with whatever else covered that memory."""
        self._loans.append((address, length, keeper))
        return Call(_borrowed, len(self._loans) - 1)

    def _place_loans(self) -> list[tuple[int, int, int]]:
        def locator() -> Callable[[int, int], tuple[int, int, int] | None]:
            order = sorted((x.address, index) for index, x in enumerate(self._blocks) if x.length)

            def locate(address: int, length: int) -> tuple[int, int, int] | None:
                if not (at := bisect_right(order, (address, len(self._blocks)))):
                    return None
                start, index = order[at - 1]
                fits = address + length <= start + self._blocks[index].length
                return (index, address - start, length) if fits else None

            return locate

        locate = locator()
        merged: list[list[int]] = []
        for start, length in sorted(x[:2] for x in self._loans if not locate(*x[:2])):
            if merged and start < merged[-1][1]:
                merged[-1][1] = max(merged[-1][1], start + length)
            else:
                merged.append([start, start + length])
        self.variable = "memory", None
        for start, end in merged:
            self.own(Block(start, end - start, None, (_raw, (end - start, start % _ALIGNMENT))))
        locate = locator()
        return [place for each in self._loans if (place := locate(*each[:2]))]

    def plan(self) -> tuple[Plan, list[Buffer]]:
        loans = self._place_loans() if self._loans else []
        assert len(loans) == len(self._loans)
        groups: list[tuple[str, bytes, list[int]]] = []
        counts: dict[str, int] = {}

        def unique(name: str) -> str:
            counts[name] = counts.get(name, 0) + 1
            return name if counts[name] == 1 else f"{name}-{counts[name]}"

        pool: list[int] = []
        pooled = _POOL_BYTES
        for index, block in enumerate(self._blocks):
            if index in self._names:
                header = block.header() if block.header else b""
                name = f"arrays/{unique(self._names[index])}.{'npy' if header else 'bin'}"
                groups.append((name, header, [index]))
                continue
            if pooled >= _POOL_BYTES:
                pool, pooled = [], 0
                groups.append((f"python/{unique('small-arrays')}.bin", b"", pool))
            pool.append(index)
            pooled += block.length
        blocks = self._blocks
        layout = [(n, len(head), [(i, blocks[i].length) for i in ids]) for n, head, ids in groups]
        buffers = [
            Buffer(name, [memoryview(head), *(memory.span(*blocks[i][:2]) for i in ids)], self)
            for name, head, ids in groups
        ]
        return Plan([block.recipe for block in blocks], layout, loans), buffers


def _raw(length: int, misalignment: int) -> tuple[Any, int]:
    space = ctypes.create_string_buffer(length + _ALIGNMENT)
    start = ctypes.addressof(space)
    return space, start + (misalignment - start) % _ALIGNMENT


_made: list[tuple[Any, int]] = []
_loans: list[tuple[int, int, int]] = []


def load(plan: Plan, fetch: Callable[[str, list[memoryview]], None]) -> None:
    """Make and fill the blocks, for the pickle that is loaded next."""
    _made[:] = [make(*arguments) for make, arguments in plan.recipes]
    _loans[:] = plan.loans
    for name, header, members in plan.buffers:
        parts = [memory.span(_made[index][1], length) for index, length in members]
        fetch(name, [memoryview(bytearray(header)), *parts])


def forget() -> None:
    _made.clear()


def _owned(index: int) -> Any:
    return _made[index][0]


def _borrowed(loan: int) -> Any:
    index, offset, length = _loans[loan]
    keeper, address = _made[index]
    buffer: Any = (ctypes.c_ubyte * length).from_address(address + offset)
    buffer.keeper = keeper
    return buffer
