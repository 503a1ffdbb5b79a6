"""NumPy: arrays with their sharing of memory, generators, and settings."""

from __future__ import annotations

import contextvars
import io
import mmap
import os
from collections.abc import Iterator
from typing import Any

import numpy

from ckptwrap.agents.python import views, wishes
from ckptwrap.agents.python.basics import Blocked, Call, Reduction, staged
from ckptwrap.agents.python.blocks import Block
from ckptwrap.agents.python.pickler import Pickler, reduces

_Array: Any = numpy.ndarray


def _address(array: Any) -> int:
    return int(_Array.ctypes.__get__(array).data)


def _bounds(array: Any) -> tuple[int, int]:
    reaches = [(length - 1) * step for length, step in zip(array.shape, array.strides)]
    start = _address(array)
    return start + sum(x for x in reaches if x < 0), (
        start + sum(x for x in reaches if x > 0) + array.itemsize
    )


def _lender(array: Any) -> Any:
    """The array that owns the memory, or else the object outside NumPy that does."""
    while True:
        if isinstance(array, memoryview):
            array = array.obj
        elif type(array).__name__ == "DummyArray" or (
            isinstance(array, _Array) and array.base is not None and not _is_mapping(array)
        ):
            array = array.base
        else:
            return array


def _is_mapping(array: Any) -> bool:
    return isinstance(array, numpy.memmap) and isinstance(array.base, mmap.mmap)


@reduces("numpy.ndarray", may_be_shared=False)
def _array(pickler: Pickler, array: Any) -> Reduction:
    if type(array).__name__ == "MaskedConstant":
        return NotImplemented
    if _is_mapping(array):
        return _mapped_file(pickler, array)
    make = _plain_array(pickler, array)
    if not array.flags.writeable:  # last, as views made from it until then must be writeable
        pickler.later.append(Call(_Array.setflags, array, False))
    if type(array) is _Array:
        return make if make is NotImplemented else make.reduction
    if make is NotImplemented:
        make = _Array.copy(_Array.view(array, _Array))
    attributes = getattr(array, "__dict__", {})
    attributes = {**attributes, "_mmap": None} if "_mmap" in attributes else attributes
    return staged(Call(_Array.view, make, type(array)), _set_attributes, attributes)


def _set_attributes(array: Any, attributes: dict[str, Any]) -> None:
    if attributes:
        vars(array).update(attributes)


def _plain_array(pickler: Pickler, array: Any) -> Any:
    lender, kind = _lender(array), _Array.dtype.__get__(array)
    form = array.shape, kind, array.strides
    if not array.nbytes or (kind.hasobject and lender is array):
        return NotImplemented
    if kind.hasobject:
        if kind.kind != "O" or getattr(lender, "dtype", None) != kind or not lender.flags.forc:
            raise Blocked(f"a view of an array of {kind}", "Make it a copy, with .copy()")
        return Call(_view_of_objects, lender, _address(array) - _address(lender), *form)
    if wishes.is_lossy:
        shape = views.dense_shape(array.shape, [step / array.itemsize for step in array.strides])
        pickler.blocks.views.append(views.View(*_bounds(array), kind.str, shape, array))
    if lender is array and array.flags.forc:
        # A variable is often a reshaped view of the whole, and that is the shape to extract.
        named = pickler.blocks.variable[1]
        is_whole = isinstance(named, _Array) and named.flags.forc and named.nbytes == array.nbytes
        shown = named if is_whole and _lender(named) is array else array
        recipe, header = (_allocate, form), lambda: _npy_header(shown)
        return pickler.blocks.own(Block(_address(array), array.nbytes, shown, recipe, header))
    if isinstance(lender, mmap.mmap):
        raise Blocked("an array in shared or mapped memory", "Use numpy.memmap, or make a copy")
    if isinstance(lender, _Array) and lender.flags.forc:
        return Call(_view, lender, _address(array) - _address(lender), *form)
    if type(lender).__name__ in ("bytearray", "array"):
        start = _address(numpy.frombuffer(lender, numpy.uint8))
        return Call(_view, lender, _address(array) - start, *form)
    start, end = _bounds(array)
    loan = pickler.blocks.borrow(start, end - start, array)
    return Call(_view, loan, _address(array) - start, *form)


def _npy_header(array: Any) -> bytes:
    stream, npy = io.BytesIO(), numpy.lib.format
    try:
        npy.write_array_header_2_0(stream, npy.header_data_from_array_1_0(array))
    except ValueError:  # that format has no words for this dtype
        return b""
    return stream.getvalue()


def _allocate(shape: tuple[int, ...], kind: Any, strides: tuple[int, ...]) -> tuple[Any, int]:
    array = _Array(shape, kind, strides=strides if shape else None)
    return array, _address(array)


def _view(lender: Any, offset: int, shape: Any, kind: Any, strides: Any) -> Any:
    return _Array(shape, kind, lender, offset, strides if shape else None)


def _view_of_objects(lender: Any, offset: int, shape: Any, kind: Any, strides: Any) -> Any:
    start = _Array.ravel(_Array.view(lender, _Array), "K")[offset // kind.itemsize :]
    return numpy.lib.stride_tricks.as_strided(start, shape, strides)


def _mapped_file(pickler: Pickler, array: Any) -> Reduction:
    if array.mode == "c" or not array.filename:
        raise Blocked("a copy-on-write memmap, or one of a nameless file", "Load it into memory")
    if array.mode != "r":
        array.flush()
    path = os.path.realpath(array.filename)
    pickler.open_paths.add(path)
    mode, order = "r" if array.mode == "r" else "r+", "C" if array.flags.c_contiguous else "F"
    return numpy.memmap, (path, array.dtype, mode, array.offset, array.shape, order)


@reduces("numpy.void")
def _record(_: Pickler, record: Any) -> Reduction:
    """A row of a structured array is a view: `for row in table: row["x"] = 1` changes the table."""
    table = record.base
    if not isinstance(table, _Array) or table.dtype.hasobject:
        return NotImplemented
    lender = _lender(table)
    if not isinstance(lender, _Array) or not lender.flags.forc:
        raise Blocked("a row of a structured array that lies in foreign memory", "Copy the array")
    offset = _address(numpy.frombuffer(record, numpy.uint8)) - _address(lender)
    return _Array.__getitem__, (_view(lender, offset, (), record.dtype, ()), ())


@reduces("numpy.flatiter")
def _flat_iterator(_: Pickler, iterator: Any) -> Reduction:
    return _advanced, (Call(getattr, iterator.base, "flat"), iterator.index)


@reduces("numpy.ndindex")
def _index_iterator(_: Pickler, iterator: Any) -> Reduction:
    inner = getattr(iterator, "_it", None)
    if inner is None:
        return NotImplemented
    if inner.finished:
        return iter, ((),)
    if not inner.iterindex:  # which does not say whether the first index has been given out
        raise Blocked("a numpy.ndindex at its start", "Use itertools.product")
    return _advanced, (Call(numpy.ndindex, inner.shape), inner.iterindex + 1)


def _advanced(iterator: Any, count: int) -> Any:
    for _ in range(count):
        next(iterator)
    return iterator


@reduces("numpy.Generator")
def _generator(_: Pickler, generator: Any) -> Reduction:
    return type(generator), (generator.bit_generator,)


@reduces("numpy.BitGenerator")
def _bit_generator(_: Pickler, bits: Any) -> Reduction:
    """NumPy 1 drops the seed sequence, from which new generators are spawned."""
    return staged(Call(type(bits), bits._seed_seq), setattr, "state", bits.state)


@reduces("numpy.vectorize")
def _vectorized(_: Pickler, function: Any) -> Reduction:
    return object.__new__, (type(function),), {**vars(function), "_ufunc": {}}


@reduces("_contextvars.Token", "builtins.Token")
def _token(_: Pickler, token: Any) -> Reduction:
    """What `with numpy.errstate` or `with numpy.printoptions` will go back to."""
    if token.var.name == "format_options":
        old = [] if token.old_value is token.MISSING else [token.old_value]
        return _new_token, (token.var, *old)
    if not token.var.name.startswith("numpy.ufunc"):
        return NotImplemented
    before = contextvars.Context()
    if token.old_value is not token.MISSING:
        before.run(token.var.set, token.old_value)
    return _new_error_state_token, (before.run(numpy.geterr),)


def _new_token(variable: Any, *old: Any) -> Any:
    for value in old:
        variable.set(value)
    return variable.set(variable.get())


def _new_error_state_token(before: dict[str, Any]) -> Any:
    numpy.seterr(**before)
    manager: Any = numpy.errstate()
    manager.__enter__()
    return manager._token


def settings() -> Iterator[Call]:
    options = {name: x for name, x in numpy.get_printoptions().items() if x is not None}
    yield Call(_set_options, options, numpy.geterr())
    yield Call(numpy.seterrcall, numpy.geterrcall())
    if hasattr(numpy.random, "get_bit_generator"):
        yield Call(vars(numpy.random)["set_bit_generator"], numpy.random.get_bit_generator())
    yield Call(numpy.random.set_state, numpy.random.get_state(legacy=False))


def _set_options(printing: dict[str, Any], errors: dict[str, Any]) -> None:
    numpy.set_printoptions(**printing)
    numpy.seterr(**errors)
