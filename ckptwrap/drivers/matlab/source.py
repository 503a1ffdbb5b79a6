"""Reads a job's .m files, for what the helpers cannot see as they run."""

import os
import re
from collections.abc import Iterable
from typing import NamedTuple

_NOT_CODE = re.compile(
    r"""(?ms)^\s*[%#]\{\s*$.*?^\s*[%#]\}\s*$|(?<![\w)\]}.'])'[^'\n]*'|"[^"\n]*"|[%#][^\n]*"""
)
_WORD = re.compile(r"[A-Za-z]\w*")
_LOOP = re.compile(r"\bckpt_(?:range|resume)\b")
_POINT = re.compile(r"\bckpt_point\s*\(\s*(\w+)\s*\)")
_MOST_FOLDERS = 1000


class Source(NamedTuple):
    """The defaults are for a compiled application, whose source is unknown."""

    files: list[str] = []  # noqa: RUF012
    several: bool = True  # it has more than one loop
    may_skip: bool = True  # a step may miss its point
    repeats_last: bool = True  # a loop's variable may be read after the loop
    obstacle: str = ""


def _index(folders: Iterable[str]) -> dict[str, list[str]]:
    """Each name that a script could call, with its files."""
    found: dict[str, list[str]] = {}
    pending = list(dict.fromkeys(folders))
    for folder in pending:
        for entry in os.scandir(folder) if os.access(folder, os.R_OK | os.X_OK) else ():
            path = os.path.normpath(entry.path)
            if entry.name.endswith(".m") and not entry.name.startswith("ckpt_"):
                owner = os.path.basename(folder)
                found.setdefault(owner[1:] if owner[:1] == "@" else entry.name[:-2], []).append(
                    path
                )
            elif entry.name[0] != "." and entry.is_dir() and len(pending) < _MOST_FOLDERS:
                is_octaves = path.endswith("share/octave")  # which may travel with the job
                pending += [] if is_octaves or path in pending else [path]
    return found


def read(words: Iterable[str]) -> Source:
    """`words` are the arguments: the names of scripts, or statements."""
    words = list(words)
    scripts = [os.path.normpath(x) for x in words if os.path.isfile(x)]
    index = _index([os.curdir, *(os.path.dirname(x) or os.curdir for x in scripts)])
    texts = {"the command": "\n".join(x for x in words if not os.path.isfile(x))}
    pending = [
        *scripts,
        *(x for word in _WORD.findall(texts["the command"]) for x in index.get(word, ())),
    ]
    for path in pending:
        if path not in texts:
            with open(path, errors="replace") as file:
                texts[path] = file.read()
            # A name in quotes counts too, as in run('step') or feval('step').
            uncommented = re.sub(r"(?m)^\s*[%#].*", "", texts[path])
            pending += (x for word in set(_WORD.findall(uncommented)) for x in index.get(word, ()))
    if len(texts) == 1 and not _LOOP.search(texts["the command"]):
        return Source()
    code = {path: _NOT_CODE.sub("", text) for path, text in texts.items()}
    whole = "\n".join(code.values())
    return Source(
        files=list(texts)[1:],
        several=len(_LOOP.findall(whole)) > 1,
        may_skip=bool(re.search(r"\b(continue|break|return)\b", whole)),
        repeats_last=any(map(_reads_variable_after_loop, code.values())),
        obstacle=_obstacle(code),
    )


def _reads_variable_after_loop(code: str) -> bool:
    for point in _POINT.finditer(code):
        later = re.search(rf"(?<![\w.]){point[1]}\b(\s*=(?!=))?", code[point.end() :])
        if later and not later[1]:
            return True
    return False


def _obstacle(code: dict[str, str]) -> str:
    for path, text in code.items():
        if re.search(r"\bparfor\b", text):
            return f"{path} has a parfor, whose workers cannot be saved. Use a plain for"
        if re.search(r"\bpersistent\b", text):
            return f"{path} has a persistent variable, which cannot be saved. Make it global"
    whole = "\n".join(code.values())
    if not _LOOP.search(whole) or not re.search(r"\bckpt_point\b", whole):
        return "the script has no loop with ckpt_range and ckpt_point. Add them to its long loop"
    return ""
