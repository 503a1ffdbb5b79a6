"""Which arrays and tensors show which memory, and so what may be rounded under which name."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from typing import Any, NamedTuple


class View(NamedTuple):
    start: int
    end: int
    kind: str  # as in a .npy header
    shape: tuple[int, ...] | None  # in the order of memory, if it shows each byte once
    value: Any


def dense_shape(shape: Sequence[int], steps: Sequence[float]) -> tuple[int, ...] | None:
    """The axes, slowest first, if they cover their memory without gaps. Steps count elements."""
    axes = sorted((abs(step), length) for step, length in zip(steps, shape) if length > 1)
    covered = 1
    for step, length in axes:
        if step != covered:
            return None
        covered *= length
    return tuple(length for _, length in reversed(axes))


def npy_header(kind: str, shape: tuple[int, ...]) -> bytes:
    """By hand, as PyTorch does not need NumPy."""
    text = f"{{'descr': '{kind}', 'fortran_order': False, 'shape': {shape}, }}"
    text += " " * (-(len(text) + 11) % 64) + "\n"
    return b"\x93NUMPY\1\0" + len(text).to_bytes(2, "little") + text.encode()


def wholes(views: list[View], regions: dict[int, tuple[int, int]]) -> dict[int, list[View]]:
    """For each region, the views of all of it. None if it is also read as anything but floats."""
    views = sorted(views, key=lambda each: each.start)
    starts = [each.start for each in views]
    found = {}
    for key, (start, length) in regions.items():
        inside = views[bisect_left(starts, start) : bisect_left(starts, start + length)]
        if {each.kind for each in inside} in ({"<f4"}, {"<f8"}):
            found[key] = [x for x in inside if x.shape and x.end - x.start == length]
    return found
