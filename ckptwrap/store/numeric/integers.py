"""Packs integers exactly: differences along the axes where that helps, then a plane at a time.

All the arithmetic wraps around, so it can be undone whatever the values are.
"""

import itertools
import math
from typing import Annotated, Any, Literal, NamedTuple

import numpy
import zstandard
from msgspec import Meta, Struct
from numpy.typing import NDArray

from ckptwrap.store import zstd

_SAMPLES = 192
_BITS_PER_PASS = 0.04  # what one more difference must save, to be worth its time
_LEAST_ROW = 16

# Planes are mostly noise, in which a search for short repeats costs time and finds only bad ones.
_ENTROPY_ONLY = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST, window_log=17, hash_log=8, min_match=7
)


class Plan(NamedTuple):
    lags: list[int]
    low_bits: Literal[4, 8]
    bits_per_value: float  # a guess


class Packed(Struct, array_like=True):
    width: Literal[2, 4, 8]
    count: Annotated[int, Meta(ge=0)]
    lags: Annotated[list[Annotated[int, Meta(gt=0)]], Meta(max_length=8)]
    low_bits: Literal[4, 8]  # in the first plane; the others have eight
    planes: Annotated[list[bytes], Meta(max_length=9)]


def plan(values: NDArray[Any], strides: tuple[int, ...]) -> Plan:
    """Tries up to two differences along each axis, in every combination, on a sample."""
    axes = [
        (each, 2 if 8 * each < len(values) else 1) for each in strides if 2 * each <= len(values)
    ]
    reach = sum(stride * order for stride, order in axes)
    if reach >= len(values):
        return Plan([], 8, 8.0 * values.itemsize)
    # The golden ratio never falls in step with the rows.
    places = reach + (numpy.arange(_SAMPLES) * 0.6180339887 % 1 * (len(values) - reach)).astype(int)
    for stride, order in reversed(axes):
        places = numpy.stack([places - stride * each for each in range(order + 1)])
    cube = values[places]
    for axis, (_, order) in enumerate(axes):
        along = cube.swapaxes(0, axis)
        for each in range(1, order + 1):
            along[each:] = along[each - 1 : -1] - along[each:]
    bits = numpy.log2(1 + 2 * abs(cube.reshape(-1, _SAMPLES).astype(numpy.float32)))
    orders = list(itertools.product(*(range(order + 1) for _, order in axes)))
    best = int(numpy.argmin(bits.mean(axis=1) + [_BITS_PER_PASS * sum(x) for x in orders]))
    lags = [stride for (stride, _), n in zip(axes, orders[best], strict=True) for _ in range(n)]
    # The top plane codes best if it holds four to eight bits of a large difference.
    large = math.ceil(numpy.sort(bits[best])[_SAMPLES * 9 // 10])
    return Plan(lags, 4 if max(large - 1, 0) % 8 < 4 else 8, float(bits[best].mean()) + 1.5)


def pack(values: NDArray[Any], plan: Plan) -> Packed:
    for lag in plan.lags:
        differences = numpy.empty_like(values)
        differences[:lag] = values[:lag]
        numpy.subtract(values[lag:], values[:-lag], out=differences[lag:])
        values = differences
    folded = values >> (8 * values.itemsize - 1)  # 0, -1, 1, -2 become 0, 1, 2, 3
    folded ^= values
    folded += folded
    folded += values < 0
    rest = folded.view(f"<u{values.itemsize}")
    packed = Packed(values.itemsize, len(values), plan.lags, plan.low_bits, [])  # type: ignore[arg-type]
    compressor = zstandard.ZstdCompressor(compression_params=_ENTROPY_ONLY)
    left, bits = int(rest.max(initial=0)).bit_length(), plan.low_bits
    while left > 0:
        plane = rest.astype(numpy.uint8)
        if bits == 4:
            plane &= 15
            half = len(plane) // 2
            plane[:half] |= plane[len(plane) - half :] * numpy.uint8(16)
            plane = plane[: len(plane) - half]
        packed.planes.append(compressor.compress(plane.data))
        left -= bits
        if left > 0:
            rest >>= bits
        bits = 8
    return packed


def unpack(packed: Packed, most: int) -> NDArray[Any]:
    count = packed.count
    if count > most or any(lag > count for lag in packed.lags):
        raise ValueError("it has too many values")
    folded = numpy.zeros(count, f"<u{packed.width}")
    for index, data in reversed(list(enumerate(packed.planes))):
        if index or packed.low_bits == 8:
            folded <<= 8
            folded |= numpy.frombuffer(zstd.unpack(data, count), numpy.uint8)
        else:
            pairs = numpy.frombuffer(zstd.unpack(data, count - count // 2), numpy.uint8)
            folded <<= 4
            folded |= numpy.concatenate((pairs & 15, pairs[: count // 2] >> 4))
    signs = folded & 1
    folded >>= 1
    folded ^= numpy.negative(signs, out=signs)
    values = folded.view(f"<i{packed.width}")
    for lag in packed.lags:
        _add_up(values, lag)
    return values


def _add_up(values: NDArray[Any], lag: int) -> None:
    """Undoes a difference. NumPy adds whole rows far faster than it sums down a column."""
    done = len(values) // lag * lag
    rows = values[:done].reshape(-1, lag)
    if lag < _LEAST_ROW:
        numpy.cumsum(rows, axis=0, out=rows)
    else:
        group = math.isqrt(len(rows))
        for row in range(1, group):
            rows[row::group] += rows[row - 1 : -1 : group]
        for row in range(group, len(rows), group):
            rows[row : row + group] += rows[row - 1]
    values[done:] += values[done - lag : len(values) - lag]
