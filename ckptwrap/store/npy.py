"""What a .npy header says about the numbers after it. NumPy is too slow to import for that."""

import re
from typing import NamedTuple

_HEADER = re.compile(
    rb"\x93NUMPY.{4,6}\{'descr': '<([fiu][248])', 'fortran_order': (True|False), "
    rb"'shape': \(([\d, ]*)\), \} *\n",
    re.DOTALL,
)
_MOST_AXES = 4


class Form(NamedTuple):
    kind: str  # such as f8
    strides: tuple[int, ...]  # in elements, to the next value along each axis; the shortest first

    @property
    def is_float(self) -> bool:
        return self.kind in ("f4", "f8")


def form(start: bytes) -> Form | None:
    """None unless the file begins with the header of a plain array of numbers."""
    header = _HEADER.match(start)
    if not header or header.end() % 8:
        return None
    shape = [length for each in re.findall(rb"\d+", header[3]) if (length := int(each)) > 1]
    strides = [1]
    for length in (shape if header[2] == b"True" else shape[::-1])[:-1]:
        strides.append(strides[-1] * length)
    return Form(header[1].decode(), tuple(strides[:_MOST_AXES]))
