"""Iterators, generators and views, which must stay tied to what they run over."""

from __future__ import annotations

import collections
import csv
import gc
import itertools
import operator
from types import SimpleNamespace
from typing import Any

from ckptwrap.agents.python import contexts
from ckptwrap.agents.python.basics import Blocked, Call, Reduction, staged
from ckptwrap.agents.python.interpreter import frames, memory
from ckptwrap.agents.python.pickler import Pickler, reduces
from ckptwrap.agents.python.values.definitions import namespace_of

_VIEWS = ("keys", "values", "items")
_ORDERED_FLAGS = 16  # in an OrderedDict's iterator: 1 for backwards, 2 for keys, 4 for values
_DIALECT = (
    "delimiter quotechar escapechar doublequote skipinitialspace lineterminator quoting strict"
)


def _source(value: Any) -> Any:
    return next((each for each in gc.get_referents(value) if isinstance(each, dict)), None)


def _view(mapping: Any, name: str, is_ordered: bool) -> Any:
    return getattr(collections.OrderedDict if is_ordered else dict, name)(mapping)


@reduces(*(f"builtins.{kind}_{view}" for kind in ("dict", "odict") for view in _VIEWS))
def _dict_view(_: Pickler, view: Any) -> Reduction:
    kind, _, name = type(view).__name__.partition("_")  # type: ignore[assignment]
    return _view, (_source(view), name, kind == "odict")


@reduces(
    "builtins.odict_iterator",
    *(f"builtins.dict_{way}{view[:-1]}iterator" for way in ("", "reverse") for view in _VIEWS),
)
def _dict_iterator(_: Pickler, iterator: Any) -> Reduction:
    """Pickle would copy the items that are left, and miss what the loop then does to them."""
    mapping, left = _source(iterator), len(iterator.__reduce__()[1][0])
    if not left:
        return iter, ((),)
    if "__builtins__" in mapping:
        raise Blocked("a loop over globals()", "Loop over list(globals()) instead")
    kind = type(iterator).__name__
    if is_ordered := kind == "odict_iterator":
        flags = memory.integer(id(iterator) + _ORDERED_FLAGS).value
        name, backwards = _VIEWS[(flags >> 1) - 1], bool(flags & 1)
    else:
        name, backwards = next(x for x in _VIEWS if x[:-1] in kind), "reverse" in kind
    length = dict.__len__(mapping)
    return _new_dict_iterator, (mapping, name, is_ordered, backwards, length - left, length)


def _new_dict_iterator(
    mapping: Any, name: str, is_ordered: bool, backwards: bool, done: int, length: int
) -> Any:
    if dict.__len__(mapping) != length:
        raise ValueError("a dict holds an iterator over itself")
    view = _view(mapping, name, is_ordered)
    iterator = reversed(view) if backwards else iter(view)
    collections.deque(itertools.islice(iterator, done), 0)
    return iterator


@reduces("builtins.list_iterator", "builtins.list_reverseiterator")
def _list_iterator(pickler: Pickler, iterator: Any) -> Reduction:
    """Within a cycle its list is still short as it loads, and its position would be cut to fit."""
    reduction = iterator.__reduce__()
    if len(reduction) > 2:
        pickler.later.append(Call(operator.methodcaller("__setstate__", reduction[2]), iterator))
    return reduction


@reduces("builtins.generator")
def _generator(pickler: Pickler, generator: Any) -> Reduction:
    if generator.gi_frame is None:
        return _spent_generator, ()
    frame = frames.Frame(generator.gi_frame)
    namespace = namespace_of(pickler, generator.gi_frame.f_globals)
    make = Call(_new_generator, frame.code, namespace)
    if generator.gi_running:  # it is on the stack, and is entered again from there
        return make.reduction
    if frame.is_suspended_in_handler():
        raise Blocked("a generator that is paused in an except block", "Yield outside that block")
    slots = frame.slots(frame.depth)
    contexts.check(slots[len(frame.names) :])
    return staged(make, _suspend, slots, frame.position, frame.blocks, frame.status)


def _spent_generator() -> Any:
    generator = (each for each in "")
    next(generator, None)
    return generator


def _new_generator(code: Any, namespace: dict[str, Any]) -> Any:
    return frames.blank_function(code, namespace)()


def _suspend(generator: Any, slots: list[Any], position: int, blocks: bytes, status: int) -> None:
    frame = frames.Frame(generator.gi_frame)
    frame.overwrite(slots, position, blocks)
    frame.status = status


@reduces("re.Match")
def _match(_: Pickler, match: Any) -> Reduction:
    for start, way in itertools.product((match.pos, match.start()), ("search", "fullmatch")):
        method, arguments = getattr(match.re, way), (match.string, start, match.endpos)
        if (again := method(*arguments)) and again.regs == match.regs:
            return method, arguments
    return NotImplemented


def _dialect(value: Any) -> dict[str, Any]:
    return {name: getattr(value.dialect, name) for name in _DIALECT.split()}


@reduces("_csv.writer")
def _csv_writer(_: Pickler, writer: Any) -> Reduction:
    write = next(x for x in gc.get_referents(writer) if callable(x) and x is not type(writer))
    return _new_csv_writer, (write, _dialect(writer))


def _new_csv_writer(write: Any, dialect: dict[str, Any]) -> Any:
    return csv.writer(SimpleNamespace(write=write), **dialect)


class _Lines:
    """Blank lines first, by which a new reader is brought to the old line number."""

    def __init__(self, blanks: int, lines: Any) -> None:
        self.blanks, self.lines = blanks, lines

    def __iter__(self) -> _Lines:
        return self

    def __next__(self) -> Any:
        if not self.blanks:
            return next(self.lines)
        self.blanks -= 1
        return ""


@reduces("_csv.reader")
def _csv_reader(_: Pickler, reader: Any) -> Reduction:
    lines = next(x for x in gc.get_referents(reader) if hasattr(type(x), "__next__"))
    lines = lines.lines if type(lines) is _Lines else lines
    return _new_csv_reader, (lines, _dialect(reader), reader.line_num)


def _new_csv_reader(lines: Any, dialect: dict[str, Any], count: int) -> Any:
    reader = csv.reader(_Lines(count, lines), **dialect)
    collections.deque(itertools.islice(reader, count), 0)
    return reader
