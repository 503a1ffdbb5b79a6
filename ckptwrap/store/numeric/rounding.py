"""Rounds floats to whole steps, and finds each value that this would move too far.

A value's fate does not depend on its neighbours, and a rounded one rounds to itself. So a value
that the job leaves alone stays as it is, however often it is saved and restored.
"""

import math
from typing import Any, NamedTuple

import numpy
from numpy.typing import NDArray

_BLOCK_BYTES = 1 << 17  # three such arrays fit a core's own cache
_MARGIN = 1 + 2**-7  # a slightly finer step leaves room for the rounding of the arithmetic
_SAMPLES = 256


class Rounded(NamedTuple):
    scale: float  # steps per unit
    steps: NDArray[Any]
    misses: NDArray[Any]  # the places of the values that must be kept exactly


def from_steps(steps: NDArray[Any], scale: float, out: NDArray[Any]) -> NDArray[Any]:
    """Dividing by a whole `scale` gives back whole numbers exactly, which multiplying would not."""
    with numpy.errstate(all="ignore"):
        numpy.divide(steps, out.dtype.type(scale), out=out, dtype=out.dtype)
    return out


@numpy.errstate(all="ignore")
def to_steps(values: NDArray[Any], tolerance: float) -> Rounded | None:
    real, facts = values.dtype.type, numpy.finfo(values.dtype)
    fineness = _MARGIN / 2 / tolerance
    if not float(facts.tiny) < fineness < float(facts.max):
        return None
    scale = real(math.ceil(fineness) if fineness > 1 else fineness)
    bound = numpy.nextafter(real(tolerance), real(0))
    most = 2.0 ** (facts.nmant - 2)  # beyond it, a rounded value might round to another step

    sample = abs(values[:: len(values) // _SAMPLES | 1])
    if numpy.mean(numpy.isfinite(sample) & (sample * scale > most)) > 0.5:
        return None
    reach = numpy.rint(numpy.maximum(values.max(), -values.min()) * scale)
    is_tame = reach <= most
    if not is_tame:
        reaches = numpy.rint(abs(values) * scale)
        reach = reaches.max(where=reaches <= most, initial=0)
        del reaches
    steps = numpy.empty(len(values), "<i2" if reach < 2**15 else "<i4" if reach < 2**31 else "<i8")

    misses = [numpy.empty(0, int)]
    count = _BLOCK_BYTES // values.itemsize
    space = numpy.empty(min(count, len(values)), real)
    for start in range(0, len(values), count):
        block = values[start : start + count]
        work = numpy.multiply(block, scale, out=space[: len(block)])
        numpy.rint(work, out=work)
        if not is_tame:
            work[~(abs(work) <= most)] = 0
        steps[start : start + count] = work
        errors = numpy.subtract(numpy.divide(work, scale, out=work), block, out=work)
        if not numpy.abs(errors, out=errors).max() < bound:
            misses.append(start + numpy.flatnonzero(~(errors < bound)))
    return Rounded(float(scale), steps, numpy.concatenate(misses))
