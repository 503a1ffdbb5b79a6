"""Turning entries back into files."""

import os
import stat
from collections.abc import Callable, Iterable
from contextlib import suppress

from ckptwrap import files
from ckptwrap.messages import Refusal, some
from ckptwrap.store import layout
from ckptwrap.store.reader import Reader
from ckptwrap.store.records import Entry

_ORDER = {"folder": 0, "file": 1, "link": 2}  # links come last, so nothing is written through one


def restore(reader: Reader, entries: Iterable[Entry], locate: Callable[[str], str] = str) -> None:
    """Make the files at `locate(name)` equal to the entries.

    Only the chunks that differ are written. It is not atomic, but it can be repeated after a crash.
    """
    ordered = sorted(entries, key=lambda entry: _ORDER[entry.kind])
    paths = [locate(entry.name) for entry in ordered]
    for entry, path in zip(ordered, paths, strict=True):
        os.makedirs(path if entry.kind == "folder" else os.path.dirname(path) or ".", exist_ok=True)
    for entry, path in zip(ordered, paths, strict=True):
        if entry.kind == "file":
            _restore_file(reader, entry, path)
        elif entry.kind == "link":
            with suppress(FileNotFoundError):
                os.unlink(path)
            os.symlink(entry.target, path)


def _restore_file(reader: Reader, entry: Entry, path: str) -> None:
    if os.path.exists(path) and not os.access(path, os.W_OK):
        os.chmod(path, 0o600)
    with files.opened(path, os.O_RDWR | os.O_CREAT, 0o600) as target:
        before = os.fstat(target)
        offset = 0
        for extent in entry.extents:
            _, length, checksum = extent
            present = os.pread(target, min(length, layout.CHUNK_BYTES), offset)
            if len(present) != length or layout.checksum(present) != checksum:
                files.write_at(target, reader.read(extent), offset)
            offset += length
        if before.st_size > offset:
            os.ftruncate(target, offset)
        if stat.S_IMODE(before.st_mode) != entry.mode & 0o777:
            os.fchmod(target, entry.mode & 0o777)


def extract(reader: Reader, folder: str) -> list[str]:
    """Write the newest whole generation's files and buffers under `folder`, replacing nothing."""
    _, manifest = reader.newest_whole() or (None, None)
    if not manifest or manifest.step.state != "resumable":
        finished = manifest and manifest.step.state == "finished"
        why = "the job has finished, and its results are in its folder"
        raise Refusal(f"{reader.path} holds no files: {why if finished else 'no save is whole'}")

    def locate(name: str) -> str:
        parts = (part for part in name.split(os.sep) if part not in ("", os.curdir, os.pardir))
        return os.path.join(folder, *parts)

    step = manifest.step
    # A link could lead out of the folder, and holds no data of its own.
    entries = [entry for entry in (*step.files, *step.buffers) if entry.kind != "link"]
    paths = [locate(entry.name) for entry in entries if entry.kind == "file"]
    if taken := [path for path in paths if os.path.lexists(path)]:
        raise Refusal(f"that would replace {some(taken)}; give --to a new folder")
    os.makedirs(folder, exist_ok=True)
    restore(reader, entries, locate)
    return paths
