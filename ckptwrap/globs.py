"""File names and patterns, relative to the job's folder. A folder stands for all that it holds."""

import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import cache


def relative(path: str) -> str:
    """One spelling for a path, which does not mention the job's folder if the path lies in it."""
    path = os.path.normpath(path)
    if os.path.isabs(path):
        parent, name = os.path.split(path)
        nearby = os.path.relpath(os.path.join(os.path.realpath(parent), name))
        return nearby if is_inside(nearby) else path
    return path


def without_folder(words: Iterable[str]) -> list[str]:
    """Arguments, with a dot for each mention of the job's folder."""
    here = {os.getcwd()}
    logical = os.environ.get("PWD", "")
    if os.path.isabs(logical) and os.path.realpath(logical) in here:
        here.add(logical)
    paths = "|".join(map(re.escape, sorted(here - {os.sep}, key=len, reverse=True))) or "(?!)"
    folder = re.compile(rf"(?<![\w./-])(?:{paths})(?![\w.-])")
    return [folder.sub(os.curdir, word) for word in words]


def is_inside(name: str) -> bool:
    return not os.path.isabs(name) and os.path.normpath(name).split(os.sep)[0] != os.pardir


def is_literal(pattern: str) -> bool:
    return glob.escape(pattern) == pattern


def matches(name: str, patterns: Iterable[str]) -> bool:
    return bool(_compiled(tuple(patterns), anywhere=False)(name))


def matches_anywhere(name: str, patterns: Sequence[str]) -> bool:
    """As `matches`, but a pattern without a slash also applies inside folders."""
    return bool(patterns and _compiled(tuple(patterns), anywhere=True)(name))


@cache
def _compiled(patterns: tuple[str, ...], anywhere: bool) -> Callable[[str], object]:
    """These are asked about every file, so a quick look at the name comes first."""
    split = [(f"**/{x}" if anywhere and os.sep not in x else x).split(os.sep) for x in patterns]
    starts = tuple(re.split(r"/?[*?[]", os.sep.join(each))[0] for each in split)
    has_everything = [os.curdir] in split

    def test(name: str) -> bool:
        if has_everything and is_inside(name):
            return True
        if not name.startswith(starts):
            return False
        parts = name.split(os.sep)
        return any(_covers(each, parts) for each in split)

    return test


def _covers(pattern: Sequence[str], parts: Sequence[str]) -> bool:
    if not pattern:
        return True
    if pattern[0] == "**":
        return any(_covers(pattern[1:], parts[skip:]) for skip in range(len(parts)))
    return bool(parts) and fnmatchcase(parts[0], pattern[0]) and _covers(pattern[1:], parts[1:])


def roots(patterns: Iterable[str]) -> Iterator[str]:
    """What the patterns name, without looking inside the folders among them."""
    for pattern in patterns:
        yield from map(os.path.normpath, glob.iglob(pattern, recursive=True, include_hidden=True))


def expand(patterns: Iterable[str]) -> Iterator[str]:
    """Every file, link and folder that the patterns cover now."""
    return contents(roots(patterns))


def contents(tops: Iterable[str]) -> Iterator[str]:
    """Those names, and all that the folders among them hold."""
    for root in tops:
        if root != os.curdir:
            yield root
        for folder, folders, names in os.walk(root):
            start = os.path.join(folder, "").removeprefix("./")
            yield from (start + name for name in folders + names)
