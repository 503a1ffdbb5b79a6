"""Where a program and its shipped libraries are."""

import os
import re
import shutil
from collections.abc import Mapping, Sequence

from ckptwrap.messages import NOT_EXECUTABLE, NOT_FOUND, Refusal

LIBRARY = re.compile(r".*\.so(\.\d+)*")


def program(name: str, environment: Mapping[str, str]) -> str:
    """A name without a slash is sought on PATH, then in the current folder."""
    path = name
    if os.sep not in name:
        on_path = shutil.which(name, path=environment.get("PATH", ""))
        here = os.path.join(os.curdir, name)
        # A job that gets no PATH means the copy that came with it, if there is one.
        standard = None if "PATH" in environment else shutil.which(name, path=os.defpath)
        path = on_path or (here if os.path.isfile(here) else standard or here)
    if os.path.isdir(path):
        raise Refusal(f"{name} is a folder; name the program in it", NOT_EXECUTABLE)
    if not os.path.exists(path):
        where = "" if os.sep in name else " on PATH or in this folder"
        raise Refusal(
            f"there is no program {name}{where}. Check its spelling; on a pool, list it in "
            "transfer_input_files",
            NOT_FOUND,
        )
    return path


def with_libraries(
    environment: Mapping[str, str], program: str | None, lib_dirs: Sequence[str] = ()
) -> dict[str, str]:
    """The environment, with `lib_dirs` and any libraries shipped with `program` on the path."""
    for folder in lib_dirs:
        if not os.path.isdir(folder):
            raise Refusal(
                f"--lib-dir {folder} is not a folder; on a pool, transfer it with the job"
            )
    shipped = (os.path.join(os.path.dirname(program), "lib"), "lib", os.curdir) if program else ()
    folders = [*lib_dirs, *filter(_holds_libraries, shipped)]
    if not folders:
        return dict(environment)
    # The loader splits its path at : and ; and expands $, so those force a relative name.
    paths = [
        os.path.relpath(folder) if re.search("[:;$]", path) else path
        for folder, path in zip(folders, map(os.path.abspath, folders), strict=True)
    ]
    search = dict.fromkeys(filter(None, (*paths, environment.get("LD_LIBRARY_PATH"))))
    return {**environment, "LD_LIBRARY_PATH": os.pathsep.join(search)}


def _holds_libraries(folder: str) -> bool:
    try:
        return any(map(LIBRARY.fullmatch, os.listdir(folder)))
    except OSError:
        return False
