"""Reads mdin the way Amber does, and derives the mdin of one launch without reformatting it."""

import contextlib
import io
import os
import re
import warnings
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import f90nml

from ckptwrap.drivers.amber import Unsupported

_MOST_BYTES = 16 << 20
_GROUP_START = re.compile(r"^[ \t]*([&$])([A-Za-z]\w*)", re.MULTILINE)
_IN_GROUP = re.compile(
    r"""'[^']*'|"[^"]*"|(?P<comment>![^\n]*)|(?P<end>/|[&$]end|\$)""", re.IGNORECASE
)
_REDIRECTION = re.compile(
    r"\s*[^=\n]*?(LISTIN|LISTOUT|DISANG|NOESY|SHIFTS|DUMPAVE|PCSHIFT|DIPOLE|CSA)[^=\n]*"
    r"=[ \t]*(\S(?:[^\r\n]*\S)?)[^\n]*"
)


class Group(NamedTuple):
    name: str
    values: dict[str, Any]
    start: int  # of its first line
    end: int  # of its values, where the terminator stands


class Mdin:
    def __init__(self, path: str) -> None:
        with open(path, "rb") as file:
            data = file.read(_MOST_BYTES + 1)
        if len(data) > _MOST_BYTES:
            raise Unsupported(f"an mdin of over {_MOST_BYTES >> 20} MiB; check the name after -i")
        self.text = os.fsdecode(data)
        self.groups = self._find_groups()
        controls = [group for group in self.groups if group.name == "cntrl"]
        if not controls:
            raise Unsupported(f"an input with no &cntrl group; check {path}")
        self._control = controls[0]
        self.control = self._control.values

        self.weights: list[dict[str, Any]] = []
        self._last_weight: Group | None = None
        self._redirections: list[re.Match[str]] = []
        if self.integer("nmropt"):
            self._find_restraints()
        self.redirections = {each[1]: each[2] for each in self._redirections}

    def _find_groups(self) -> list[Group]:
        groups = []
        position = 0
        while start := _GROUP_START.search(self.text, position):
            name, position = start[2].lower(), start.end()
            is_title = "\n" not in self.text[: start.start() + 1] and not self._is_untitled(name)
            if is_title or name == "end" or (start[1] == "$" and name not in _DOLLAR_GROUPS):
                continue
            body, cursor = [], position
            for token in _IN_GROUP.finditer(self.text, position):
                if token.lastgroup:
                    body.append(self.text[cursor : token.start()])
                    cursor = token.end()
                if token.lastgroup == "end":
                    break
            else:
                raise Unsupported(f"an mdin whose &{name} group never ends; close it with /")
            values = _parse(name, "".join(body)) if name != "rst" else {}
            groups.append(Group(name, values, start.start(), token.start()))
            position = cursor
        return groups

    def _is_untitled(self, first_word: str) -> bool:
        starts = (each[2].lower() for each in _GROUP_START.finditer(self.text))
        return first_word == "cntrl" and list(starts).count("cntrl") == 1

    def _find_restraints(self) -> None:
        for group in self.groups:
            if group.name == "wt":
                kind = str(group.values.get("type", "")).strip().upper()
                if kind == "END":
                    self._last_weight = group
                    break
                self.weights.append(group.values | {"type": kind})
        if not self._last_weight:
            raise Unsupported("nmropt without a closing &wt type='END' / line; add one")
        position = self.text.find("\n", self._last_weight.end)
        while position >= 0 and (found := _REDIRECTION.match(self.text, position)):
            self._redirections.append(found)
            position = found.end()

    def integer(self, key: str, default: int = 0) -> int:
        value = self.control.get(key, default)
        if not isinstance(value, int):
            raise Unsupported(f"{key} = {value}; write it as a whole number")
        return value

    def weight_setting(self, kind: str) -> int:
        """istep1 of the last &wt line of a type that sets something, such as DUMPFREQ."""
        values = [each.get("istep1", 0) for each in self.weights if each["type"] == kind]
        return values[-1] if values and isinstance(values[-1], int) else 0

    @property
    def is_minimisation(self) -> bool:
        return self.integer("imin") == 1

    @property
    def steps(self) -> int:
        return self.integer("maxcyc" if self.is_minimisation else "nstlim", 1)

    @property
    def is_periodic(self) -> bool:
        return self.integer("ntb", 0 if self.integer("igb") else 1) > 0

    def derive(self, overrides: Mapping[str, int], offset: int, names: Mapping[str, str]) -> bytes:
        """This mdin with later values for some keys, and other names for redirected files."""
        edits = [(self._control.end, self._control.end, override_text(overrides))]
        if self._last_weight and offset:
            # NSTEP0 starts the counter that ramps, varying restraints and dumps all follow.
            line = f" &wt type='NSTEP0', istep1={self.weight_setting('NSTEP0') + offset} /\n"
            edits.append((self._last_weight.start, self._last_weight.start, line))
        for found in self._redirections:
            if found[1] in names:
                edits.append((*found.span(2), names[found[1]]))
        text = self.text
        for start, end, replacement in sorted(edits, reverse=True):
            text = text[:start] + replacement + text[end:]
        return os.fsencode(text)


_DOLLAR_GROUPS = ("cntrl", "ewald", "wt", "rst", "qmmm")  # other lines with a $ are free text


def override_text(overrides: Mapping[str, int]) -> str:
    """Within a namelist group, the last value given for a key is the one that counts."""
    return "".join(f" {key}={value}," for key, value in overrides.items())


@lru_cache  # the jobs of a sweep often share their groups
def _parse(name: str, body: str) -> dict[str, Any]:
    # f90nml gets one clean group at a time, since it misreads titles and &end.
    source = f"&group {body}\n/\n".replace("\r", "")
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
            values = f90nml.reads(source)["group"]
    except Exception:  # it has no error type of its own
        raise Unsupported(f"an &{name} group that cannot be read; check its syntax") from None
    return {key: value for key, value in values.items() if value is not None}
