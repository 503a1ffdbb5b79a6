"""Amber's command line."""

import os
from collections.abc import Mapping, Sequence

_DEFAULT_NAMES = {
    "-i": "mdin",
    "-p": "prmtop",
    "-c": "inpcrd",
    "-ref": "refc",
    "-o": "mdout",
    "-r": "restrt",
    "-x": "mdcrd",
    "-v": "mdvel",
    "-frc": "mdfrc",
    "-e": "mden",
    "-inf": "mdinfo",
}
_ALIASES = {"-z": "-ref", "-t": "-x"}
_SWITCHES = ("-O", "-AllowSmallBox")
# These name files that matter only in modes which mdin must switch on.
_IDLE_FLAGS = ("-l", "-y", "-mtmd", "-radii", "-amd", "-scaledMD", "-idip", "-rdip", "-mdip")
_MODES = {
    "-A": "appending with -A; write to new files instead",
    "-ng": "a multi-group run (-ng), such as replica exchange or thermodynamic integration",
    "-groupfile": "a multi-group run (-groupfile), such as replica exchange",
    "-rem": "replica exchange (-rem)",
    "-cpin": "constant pH (-cpin)",
    "-cein": "constant redox potential (-cein)",
    "-suffix": "-suffix; name each output with its own flag instead",
}


class Command:
    def __init__(self, argv: Sequence[str], program_index: int) -> None:
        self._front = list(argv[: program_index + 1])
        self.program = os.path.basename(argv[program_index])
        self.names = dict(_DEFAULT_NAMES)
        self.unsupported = ""
        self._given: dict[str, list[str]] = {}
        words = iter(argv[program_index + 1 :])
        for word in words:
            flag = _ALIASES.get(word, word)
            if flag in _SWITCHES:
                self._given[flag] = []
            elif (flag in self.names or flag in _IDLE_FLAGS) and (value := next(words, "")):
                self._given[flag] = [value]
                self.names[flag] = value
            elif not self.unsupported:
                self.unsupported = _MODES.get(flag, f"the argument {word}")
        self.overwrites = "-O" in self._given
        self.appends = "-A" in argv[program_index:]

    @property
    def is_sander(self) -> bool:
        return self.program.startswith("sander")

    def with_files(self, names: Mapping[str, str]) -> list[str]:
        flags = self._given | {flag: [name] for flag, name in names.items()}
        return [*self._front, *(word for flag, value in flags.items() for word in (flag, *value))]
