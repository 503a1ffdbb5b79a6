"""Reads a job's .m files, for what the helpers cannot see as they run."""

import os
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

_NOT_CODE = re.compile(
    r"""(?ms)^\s*[%#]\{\s*$.*?^\s*[%#]\}\s*$|(?<![\w)\]}.'])'[^'\n]*'|"[^"\n]*"|[%#][^\n]*"""
)
_WORD = re.compile(r"[A-Za-z]\w*")
_LOOP = re.compile(r"\bckpt_(?:range|resume)\b")
_POINT = re.compile(r"\bckpt_point\s*\(\s*(\w+)\s*\)")
_SEES_EVERY_VARIABLE = r"\b(save|whos?|eval\w*|exist)\b"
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
    scripts_code = [x for x in code.values() if not re.match(r"\s*(function|classdef)\b", x)]
    is_conditional = any(
        x[:1] == ["if"] for text in code.values() for x in _blocks_after_points(text)
    )
    return Source(
        files=list(texts)[1:],
        several=len(_LOOP.findall(whole)) > 1,
        may_skip=is_conditional or bool(re.search(r"\b(continue|break|return)\b", whole)),
        repeats_last=any(
            _reads_variable_outside_loop(text, "\n".join(x for x in scripts_code if x is not text))
            for text in code.values()
        ),
        obstacle=_obstacle(code),
    )


def _reads_variable_outside_loop(code: str, scripts: str) -> bool:
    """`scripts` is other code that may share the workspace."""
    for point in _POINT.finditer(code):
        head = rf"\bfor[ \t(]+{point[1]}\s*="
        starts = [found.start() for found in re.finditer(head, code[: point.start()])]
        for outside in (code[point.end() :], code[: max(starts, default=0)], scripts):
            use = re.search(rf"({head})|(?<![\w.]){point[1]}\b", outside)
            if (use and not use[1]) or re.search(_SEES_EVERY_VARIABLE, outside):
                return True
    return False


def _blocks_after_points(code: str) -> Iterator[list[str]]:
    """For each ckpt_point, the blocks that end straight after it, from the innermost on."""
    count = 1
    while count:  # an `end` in brackets is an index
        code, count = re.subn(r"\([^()]*\)|\[[^\[\]]*\]|\{[^{}]*\}", " ", code)
    blocks: list[str] = []
    closed: list[str] | None = None
    for word in (*re.findall(r"\.?[A-Za-z]\w*", code), ""):
        if re.fullmatch(r"end(for|while|if|switch|_try_catch|_unwind_protect)?", word) and blocks:
            if closed is not None:
                closed.append(blocks[-1])
            blocks.pop()
            continue
        if closed is not None:
            yield closed
        closed = [] if word == "ckpt_point" else None
        if word in ("for", "while", "if", "switch", "try", "unwind_protect"):
            blocks.append(word)


def _obstacle(code: dict[str, str]) -> str:
    for path, text in code.items():
        if re.search(r"\bparfor\b", text):
            return f"{path} has a parfor, whose workers cannot be saved. Use a plain for"
        if re.search(r"\bpersistent\b", text):
            return f"{path} has a persistent variable, which cannot be saved. Make it global"
        if any({"for", "while"}.isdisjoint(each) for each in _blocks_after_points(text)):
            return f"{path} has code after a ckpt_point. Put it last in a for or while loop"
    whole = "\n".join(code.values())
    if not _LOOP.search(whole) or not re.search(r"\bckpt_point\b", whole):
        return "the script has no loop with ckpt_range and ckpt_point. Add them to its long loop"
    return ""
