"""The converted file's name, and how it differs from the original."""

import difflib
import os

_MARK = ".ckpt"


def converted_name(path: str) -> str:
    """job.sub becomes job.ckpt.sub, which stays as it is."""
    stem, suffix = os.path.splitext(path)
    return path if stem.endswith(_MARK) else f"{stem}{_MARK}{suffix or '.sub'}"


def shown(old_text: str, new_text: str) -> list[str]:
    """The lines that went, after a minus, and those that came, after a plus."""
    lines = difflib.unified_diff(old_text.splitlines(), new_text.splitlines(), n=0)
    return [f"{line[0]} {line[1:]}".rstrip() for line in list(lines)[2:] if line[0] != "@"]
