"""The few things that are needed from a prmtop file."""

import re
from itertools import takewhile

from ckptwrap.drivers.amber import Unsupported


def read_section(path: str, flag: str) -> list[float]:
    with open(path, encoding="latin-1") as file:
        if any(line.split() == ["%FLAG", flag] for line in file if line.startswith("%")):
            for line in file:
                if found := re.match(r"%FORMAT *\( *\d*[A-Za-z](\d+)", line):
                    width = int(found[1])
                    rows = (row.rstrip() for row in takewhile(lambda row: row[0] != "%", file))
                    return [
                        float(row[at : at + width])
                        for row in rows
                        for at in range(0, len(row), width)
                    ]
    raise Unsupported(f"a topology with no {flag} section; check {path}")


def atom_count(path: str) -> int:
    return int(read_section(path, "POINTERS")[0])
