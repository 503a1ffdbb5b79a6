"""Open files, layer by layer. The checkpoint holds their content, so none is ever truncated."""

from __future__ import annotations

import ctypes
import io
import os
import stat
import sys
from itertools import compress
from typing import Any

from ckptwrap.agents.python.basics import Blocked, Call, Reduction, staged
from ckptwrap.agents.python.interpreter import memory, texts
from ckptwrap.agents.python.pickler import Pickler, look_up, reduces
from ckptwrap.agents.python.values.handles import spent

_WRITERS = (io.BufferedWriter, io.BufferedRandom)


def standard_streams() -> list[tuple[Any, Call]]:
    pairs = []
    for name in ("__stdin__", "__stdout__", "__stderr__"):
        layer: Any = getattr(sys, name)
        for inner in (".buffer", ".raw", ""):
            if layer is not None:
                pairs.append((layer, Call(look_up, "sys", name)))
                layer, name = getattr(layer, inner[1:], None), name + inner
    return pairs


def flush_all(everything: list[Any], kinds: list[type]) -> None:
    """Afterwards what was written is in the files, and on stdout."""
    files = compress(everything, map({io.TextIOWrapper, *_WRITERS}.__contains__, kinds))
    for file in sorted(files, key=lambda each: type(each) in _WRITERS):
        is_text = type(file) is io.TextIOWrapper
        # Flushing a text file that is being read would make it forget where it is.
        if not _is_unusable(file) and (not is_text or texts.has_unwritten(file)):
            file.flush()
    memory.c_function("fflush", None, ctypes.c_void_p)(None)


def _is_unusable(file: Any) -> bool:
    try:
        return bool(file.closed)
    except ValueError:  # detached from its buffer
        return True


@reduces("_io.FileIO", may_be_shared=False)
def _raw_file(pickler: Pickler, file: io.FileIO) -> Reduction:
    if file.closed:
        return _closed, (file.mode, 0, file.name)
    if file.fileno() <= 2:
        return io.FileIO, (file.fileno(), file.mode, False)
    path, status = os.readlink(f"/proc/self/fd/{file.fileno()}"), os.fstat(file.fileno())
    if not stat.S_ISREG(status.st_mode) and path not in (os.devnull, "/dev/urandom"):
        raise Blocked(f"a pipe or a device ({path})")
    if not status.st_nlink:
        raise Blocked("a file that has no name", "Use tempfile.NamedTemporaryFile")
    pickler.open_paths.add(path)
    return _reopen, (path, file.mode, file.tell(), file.name)


def _reopen(path: str, mode: str, position: int, name: Any) -> io.FileIO:
    def as_it_is(path: str, flags: int) -> int:
        return os.open(path, flags & ~(os.O_TRUNC | os.O_EXCL), 0o666)

    file = io.FileIO(path, mode, opener=as_it_is)
    if "a" not in mode:
        file.seek(position)
    file.name = name
    return file


def _closed(mode: str, buffering: int, name: Any) -> Any:
    with open(os.devnull, mode.replace("x", "w"), buffering) as file:
        layer = getattr(file, "buffer", file)
        raw: Any = getattr(layer, "raw", layer)
        raw.name = name
    return file


@reduces("_io.BufferedReader", "_io.BufferedWriter", "_io.BufferedRandom", may_be_shared=False)
def _buffered_file(_: Pickler, file: Any) -> Reduction:
    if _is_unusable(file):
        is_plain = type(file.raw) is io.FileIO
        return (_closed, (file.mode, -1, file.name)) if is_plain else spent(file)
    keeps_place = file.seekable() and "a" not in str(getattr(file.raw, "mode", ""))
    is_standard = type(file.raw) is io.FileIO and file.fileno() <= 2
    position = file.tell() if keeps_place and not is_standard else None
    return _buffer, (type(file), file.raw, position)


def _buffer(kind: Any, raw: Any, position: int | None) -> Any:
    if position is not None:
        raw.seek(position)
    return kind(raw)


@reduces("_io.TextIOWrapper", may_be_shared=False)
def _text_file(_: Pickler, file: Any) -> Reduction:
    if _is_unusable(file):
        is_plain = file.buffer is not None and "mode" in vars(file)
        return (_closed, (file.mode, -1, file.name)) if is_plain else spent(file)
    traits = file.encoding, file.errors, texts.newline(file), file.line_buffering
    make = Call(type(file), file.buffer, *traits, file.write_through)
    return staged(make, _resume_text, texts.reading_state(file), vars(file))


def _resume_text(file: io.TextIOWrapper, state: tuple[Any, ...], fields: dict[str, Any]) -> None:
    vars(texts.set_reading_state(file, state)).update(fields)


@reduces("gzip.GzipFile", "bz2.BZ2File", "lzma.LZMAFile")
def _compressed_file(pickler: Pickler, file: Any) -> Reduction:
    if file.closed:
        return spent(file)
    if not file.readable():
        raise Blocked("a compressed file being written", "Write it plain, and compress it last")
    path = os.readlink(f"/proc/self/fd/{file.fileno()}")
    pickler.open_paths.add(path)
    return _reopen_compressed, (type(file), path, file.tell())


def _reopen_compressed(kind: Any, path: str, position: int) -> Any:
    file = kind(path, "rb")
    file.seek(position)
    return file


@reduces("posix.DirEntry")
def _folder_entry(_: Pickler, entry: Any) -> Reduction:
    raise Blocked("an entry from os.scandir", "Use os.listdir or pathlib instead")


@reduces("pathlib.PurePath")
def _path(_: Pickler, path: Any) -> Reduction:
    """As one string, so that a move of the job's folder can be followed."""
    return type(path), (str(path),)


@reduces("builtins.memoryview")
def _memory_view(_: Pickler, view: memoryview) -> Reduction:
    whole = memoryview(view.obj)
    if (whole.shape, whole.strides, whole.format) != (view.shape, view.strides, view.format):
        raise Blocked("a memoryview of part of something")
    return memoryview, (view.obj,)
