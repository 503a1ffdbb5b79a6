"""Copies a program, with the libraries that a bare node lacks."""

import filecmp
import os
import re
import shutil
from collections.abc import Mapping

from msgspec import Struct

from ckptwrap import files
from ckptwrap.messages import Refusal, some
from ckptwrap.shipping.dependencies import examine, is_glibc

# A graphics driver's libraries must match the node's kernel module.
_OF_THE_NODE = re.compile(r"lib(cuda|nvcuvid|nvidia-[\w-]+)\.so.*")


class Staged(Struct):
    program: str
    libraries: list[str]
    replaced: list[str]  # files that were there already, with other content
    bytes: int
    glibc: str | None


def stage(program: str, folder: str, environment: Mapping[str, str]) -> Staged:
    report = examine(program, environment)
    lacks_only_driver = len(report.problems) == len(report.missing) and all(
        _OF_THE_NODE.fullmatch(each.library) for each in report.missing
    )
    if not lacks_only_driver:
        raise Refusal("\n".join([*report.problems, "Nothing was staged"]))
    libraries = {
        name: path
        for name, path in report.libraries.items()
        if not is_glibc(name) and not _OF_THE_NODE.fullmatch(name)
    }
    if by_path := [name for name in libraries if os.sep in name]:
        raise Refusal(
            f"{program} names {some(by_path)} by path, so a copy would never be used. Link it "
            "with -L and -l instead"
        )
    copy = os.path.join(folder, os.path.basename(program))
    copies = {os.path.join(folder, "lib", name): path for name, path in libraries.items()}
    os.makedirs(os.path.join(folder, "lib"), exist_ok=True)
    replaced = [to for to, source in {**copies, copy: program}.items() if _copy(source, to)]
    size = sum(map(os.path.getsize, (copy, *copies)))
    return Staged(copy, sorted(libraries), replaced, size, report.glibc)


def _copy(source: str, target: str) -> bool:
    """True if a different file was replaced."""
    existed = os.path.exists(target)
    if existed and not os.path.islink(target) and filecmp.cmp(source, target, shallow=False):
        return False
    with (
        files.replacing(target, 0o755) as descriptor,
        open(source, "rb") as original,
        open(descriptor, "wb", closefd=False) as copy,
    ):
        shutil.copyfileobj(original, copy, files.BLOCK_BYTES)
    return existed
