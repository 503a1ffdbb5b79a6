"""Reads a submit file into its statements, and finds what is in force at each `queue`.

HTCondor's bindings say what the lines mean. They know no line numbers and stop at the first
`queue`, so the file is split here, and handed to them piece by piece.
"""

import os
import re
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass

import htcondor2

from ckptwrap.messages import Refusal
from ckptwrap.submission.macros import Macros

_MOST_BYTES = 32 << 20
_MOST_NESTING = 20
_ASSIGNMENT = re.compile(r"(\+?[\w.]+)\s*(@?=)")
_QUEUE = re.compile(r"queue(\s+(?!=)|$)", re.IGNORECASE)
_OPEN_LIST = re.compile(r"\b(in|from|matching)\b[^(]*(?<!\$)\([^)]*$", re.IGNORECASE)
_INCLUDE = re.compile(r"@?include(?:\s+ifexists?)?\s*:\s*(.*[^|])", re.IGNORECASE)


@dataclass(eq=False)
class Statement:
    file: str
    line: int
    source: list[str]  # as written
    text: str  # with continued lines joined; empty for a comment
    key: str = ""  # that it sets
    depth: int = 0  # of the `if`s that are open after it
    is_included: bool = False  # an include line brings it in

    @property
    def key_as_written(self) -> str:
        return re.split(r"[\s@=]", self.text)[0]

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}"

    def refusal(self, problem: str) -> Refusal:
        return Mistake(self, problem)


class Mistake(Refusal):
    """One that stops the reading of a file."""

    def __init__(self, where: Statement, problem: str) -> None:
        super().__init__(f"{where.place}: {problem}")
        self.where, self.problem = where, problem


@dataclass(eq=False)
class Queue:
    statement: Statement
    raw: dict[str, str]  # by key in lower case, with macros unexpanded
    origins: dict[str, Statement]


def read_text(path: str) -> str:
    if not os.path.isfile(path):
        raise Refusal(f"there is no file {path}. Name a submit file")
    if os.path.getsize(path) > _MOST_BYTES:
        raise Refusal(f"{path} is over {_MOST_BYTES >> 20} MiB, too large for a submit file")
    with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
        text = file.read()
    if "\0" in text:
        raise Refusal(f"{path} is not a submit file in plain text. If it is one, save it as UTF-8")
    return text


def assignment(key: str, value: str) -> str:
    return f"{key} @=end\n{value}\n@end" if "\n" in value else f"{key} = {value}".rstrip()


def canonical(key: str) -> str:
    return re.sub(r"^\+", "my.", key.lower())


def logical_lines(lines: Iterator[tuple[int, str]]) -> Iterator[tuple[int, list[str], str]]:
    """The number, the source and the text of each. Of a comment inside one, the last sign stays."""
    for number, line in lines:
        source, text = [line], "" if line.lstrip().startswith("#") else line.strip()
        while text.endswith("\\") and (following := next(lines, None)):
            source.append(following[1])
            more = following[1].strip()
            text = text[:-1] + (more[-1] if more.startswith("#") else more)
        yield number, source, text.removesuffix("\\").strip()


def _statements(path: str, text: str) -> Iterator[Statement]:
    lines = logical_lines(enumerate(text.removesuffix("\n").split("\n"), 1))
    for number, source, first in lines:
        key, end = "", None
        if found := _ASSIGNMENT.match(first):
            key = canonical(found[1])
            end = f"@{first[found.end() :].strip()}" if found[2] == "@=" else None
        elif _QUEUE.match(first) and _OPEN_LIST.search(re.sub(r"\$\w*\([^)]*\)", "", first)):
            end = ")"
        texts = [first]
        for _, more_source, more in lines if end else ():
            source += more_source
            texts += [more] if more or not more_source[0].strip() else []
            if end and more.startswith(end):
                break
        yield Statement(path, number, source, "\n".join(texts), key)


class SubmitFile:
    def __init__(self, path: str, text: str | None = None) -> None:
        self.path = path
        self.text = read_text(path) if text is None else text
        if not re.search(r"(?im)^[ \t]*(executable|queue)\b", self.text):
            raise Refusal(
                f"{path} is not a submit file: it has no executable and no queue line. Name the "
                "file that you give to condor_submit"
            )
        self.statements: list[Statement] = []
        self.queues: list[Queue] = []
        self._settled = {"submit_file": path}
        self._pending: list[Statement] = []  # since `_settled`
        self._origins: dict[str, Statement] = {}
        self._depth = 0
        self._read(path, self.text, 0)
        if self._depth:
            raise Refusal(f"{path} has an `if` with no `endif`. Add one")
        self._in_force()  # the lines after the last `queue` must be sound too

    def _read(self, path: str, text: str, nesting: int) -> None:
        for statement in _statements(path, text):
            word = "" if statement.key else "".join(statement.text.lower().split()[:1])
            self._depth += (word == "if") - (word == "endif")
            statement.depth, statement.is_included = self._depth, nesting > 0
            self.statements.append(statement)
            if _QUEUE.match(statement.text):
                if not self._is_reached():
                    continue
                if nesting or self._depth:
                    raise statement.refusal(
                        "HTCondor takes no queue line in an include or an `if`. Move it out"
                    )
                self.queues.append(Queue(statement, self._in_force(), dict(self._origins)))
            elif statement.text and not self._include(statement, nesting):
                if statement.key and self._is_reached():
                    self._origins[statement.key] = statement
                self._pending.append(statement)

    def _include(self, statement: Statement, nesting: int) -> bool:
        if not (found := _INCLUDE.fullmatch(statement.text)) or not self._is_reached():
            return False
        path = found[1]
        if "$" in path:
            path = Macros(self._in_force(), statement.place).expand(path)
        if not os.path.isfile(path):
            if "ifexist" in statement.text.lower().partition(":")[0]:
                return True
            raise statement.refusal(f"there is no file {path} to include. Check its name")
        if nesting >= _MOST_NESTING:
            raise statement.refusal(f"{path} includes itself. Remove this line")
        self._read(path, read_text(path), nesting + 1)
        return True

    def _is_reached(self) -> bool:
        return not self._depth or "ckptwrap_probe" in self._evaluate(None, "ckptwrap_probe = 1")

    def _in_force(self) -> dict[str, str]:
        raw = self._evaluate(None)
        if not self._depth:
            self._settled, self._pending = raw, []
        return raw

    def _evaluate(self, count: int | None, extra: str = "") -> dict[str, str]:
        """The settings after that many pending statements, or else after all."""
        pending = self._pending[:count]
        lines = [*(assignment(*each) for each in self._settled.items()), *(x.text for x in pending)]
        endings = ["endif"] * (pending[-1].depth if pending else 0)
        try:
            submit = htcondor2.Submit("\n".join([*lines, extra, *endings, ""]))
        except ValueError:
            if count is not None:
                raise
            culprit = pending[bisect_left(range(1, len(pending)), True, key=self._fails_after)]
            raise culprit.refusal(
                f"HTCondor cannot read {culprit.text[:80]!r}. Write name = value, in UTF-8, or "
                "start the line with # to make it a comment"
            ) from None
        return {key.lower(): value for key, value in submit.items()}

    def _fails_after(self, count: int) -> bool:
        try:
            self._evaluate(count)
        except ValueError:
            return True
        return False
