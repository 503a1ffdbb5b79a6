"""A job that has moved finds its new folder in every string that named the old one."""

from __future__ import annotations

import io
import pickle
import pickletools
import re

_STRINGS = ("SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8")
_FRAME_HEADER = 9


def relocate(data: bytes, old: str, new: str) -> bytes:
    """Rewrites a stream of pickles. Only the frames that mention the folder are taken apart."""
    needle = old.encode("utf-8", "surrogatepass")
    if old in (new, "/") or needle not in data:
        return data
    pattern = re.compile(rf"(?<![\w.-]){re.escape(old)}(?![\w.-])")
    stream, pieces = io.BytesIO(data), []
    while (start := stream.tell()) < len(data):
        if data[start : start + 1] == pickle.FRAME:
            end = start + _FRAME_HEADER + int.from_bytes(data[start + 1 : start + 9], "little")
            if data.find(needle, start, end) >= 0:
                stream.seek(start + _FRAME_HEADER)  # frames are optional, so this one is dropped
                continue
            stream.seek(end)
        else:
            opcode, text, _ = next(pickletools.genops(stream))
            if opcode.name in _STRINGS and isinstance(text, str) and old in text:
                moved = pattern.sub(lambda _: new, text).encode("utf-8", "surrogatepass")
                pieces += [pickle.BINUNICODE8, len(moved).to_bytes(8, "little"), moved]
                continue
        pieces.append(data[start : stream.tell()])
    return b"".join(pieces)
