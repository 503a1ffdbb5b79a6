"""What one ELF file asks of the loader, and what it offers."""

import io
import os
from functools import cache
from pathlib import Path
from typing import NamedTuple

from elftools.common.exceptions import ELFError
from elftools.elf.dynamic import DynamicSegment
from elftools.elf.elffile import ELFFile
from elftools.elf.gnuversions import GNUVerDefSection, GNUVerNeedSection
from elftools.elf.segments import InterpSegment


class Elf(NamedTuple):
    path: str
    machine: str  # such as "64-bit x64"
    loader: str
    needed: list[str]
    rpath: list[str]
    runpath: list[str]
    needed_versions: dict[str, set[str]]  # per library
    defined_versions: set[str]


@cache
def read(path: str) -> Elf | None:
    """None unless it is a whole, readable ELF file."""
    if not os.path.isfile(path):
        return None
    try:
        with open(path, "rb") as file:
            return _describe(path, ELFFile(file))
    except (OSError, ELFError, ValueError, OverflowError):
        return None


def _describe(path: str, elf: ELFFile) -> Elf:
    loader = ""
    tags: dict[str, list[str]] = {"needed": [], "rpath": [], "runpath": []}
    for segment in elf.iter_segments():
        if segment["p_offset"] + segment["p_filesz"] > elf.stream_len:
            raise ELFError("the file is cut short")
        if isinstance(segment, InterpSegment):
            loader = segment.get_interp_name()
        elif isinstance(segment, DynamicSegment):
            for tag in segment.iter_tags():
                for kind, values in tags.items():
                    values += getattr(tag, kind).split(":") if hasattr(tag, kind) else []

    needed_versions: dict[str, set[str]] = {}
    defined_versions: set[str] = set()
    for section in elf.iter_sections():
        if isinstance(section, GNUVerNeedSection):
            for library, versions in section.iter_versions():
                strong = (each.name for each in versions if not each["vna_flags"])
                needed_versions.setdefault(str(library.name), set()).update(strong)
        elif isinstance(section, GNUVerDefSection):
            defined_versions.update(next(names).name for _, names in section.iter_versions())

    architecture = elf.get_machine_arch()
    machine = f"{elf.elfclass}-bit {'x86-64' if architecture == 'x64' else architecture}"
    needed, rpath, runpath = tags.values()
    return Elf(path, machine, loader, needed, rpath, runpath, needed_versions, defined_versions)


def stripped(path: Path) -> bytes:
    """Only what the loader maps. Symbols for debugging, which follow it, can be most of a file."""
    data = path.read_bytes()
    segments = ELFFile(io.BytesIO(data)).iter_segments()
    return data[: max(each["p_offset"] + each["p_filesz"] for each in segments)]
