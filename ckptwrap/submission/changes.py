"""The converted file's name, and how it differs from the original."""

import os
from collections import Counter
from collections.abc import Iterator

_MARK = ".ckpt"


def converted_name(path: str) -> str:
    """job.sub becomes job.ckpt.sub, which stays as it is."""
    stem, suffix = os.path.splitext(path)
    return path if stem.endswith(_MARK) else f"{stem}{_MARK}{suffix or '.sub'}"


def shown(old_text: str, new_text: str) -> list[str]:
    """The lines that went, after a minus, and those that came, after a plus."""
    old, new = old_text.splitlines(), new_text.splitlines()
    return [*_beyond(old, new, "-"), *_beyond(new, old, "+")]


def _beyond(lines: list[str], others: list[str], sign: str) -> Iterator[str]:
    """difflib would take quadratic time over a file with thousands of queue lines."""
    unmatched = Counter(others)
    for line in lines:
        unmatched[line] -= 1
        if unmatched[line] < 0:
            yield f"{sign} {line}".rstrip()
