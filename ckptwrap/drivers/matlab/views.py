"""The job's files as they were at a record, for the code that runs again after it.

Shown the checkpoint's later files, a test such as `exist(result)` would take another way.
"""

import os
from collections.abc import Iterable

import msgspec

from ckptwrap.agents.journal import Journal
from ckptwrap.drivers.base import Running

_NAME = "files.msgpack"
_MOST_FILE_BYTES = 1 << 16  # a larger file is taken to have only grown since
_MOST_BYTES = 8 << 20

View = dict[bytes, int | bytes]  # each name, with its content or its length


def write(record: str, names: Iterable[str]) -> None:
    view: View = {}
    room = _MOST_BYTES
    for name in filter(os.path.isfile, sorted(names)):
        view[os.fsencode(name)] = size = os.path.getsize(name)
        if size <= min(room, _MOST_FILE_BYTES):
            room -= size
            with open(name, "rb") as file:
                view[os.fsencode(name)] = file.read()
    with open(os.path.join(record, _NAME), "wb") as output:
        output.write(msgspec.msgpack.encode(view))


def show(record: str, running: Running, journal: Journal) -> None:
    with open(os.path.join(record, _NAME), "rb") as source:
        decoded = msgspec.msgpack.decode(source.read(), type=View)
    view = {os.fsdecode(name): each for name, each in decoded.items()}
    for name in running.preview(view):
        content = view[name]
        if isinstance(content, bytes):
            if not os.path.exists(name):
                journal.note(name, "rewrite")
                os.makedirs(os.path.dirname(name) or os.curdir, exist_ok=True)
            with open(name, "wb") as file:
                file.write(content)
        elif os.path.isfile(name) and os.path.getsize(name) > content:
            os.truncate(name, content)
