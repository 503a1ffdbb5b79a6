"""The records that the helpers write: a folder for each loop, named by its number."""

import os
import re
import shutil
from functools import partial

from ckptwrap import files
from ckptwrap.drivers.base import Buffer, Saved
from ckptwrap.messages import Refusal


class Records:
    def __init__(self, folder: str, saved: Saved | None) -> None:
        self._folder, self._new = os.path.join(folder, "records"), os.path.join(folder, "new")
        os.makedirs(self._folder)
        sinks = {}
        for name in saved.sizes if saved else ():
            loop, _, leaf = name.partition(os.sep)
            if not loop.removeprefix("loop").isdigit() or os.sep in leaf:
                raise Refusal(f"the checkpoint holds {name}, which is no record of a loop")
            path = os.path.join(self._folder, loop.removeprefix("loop"), leaf)
            os.makedirs(os.path.dirname(path), exist_ok=True)
            open(path, "wb").close()
            sinks[name] = partial(files.write_into, path)
        if saved:
            saved.pour(sinks)

    def numbers(self) -> list[int]:
        return sorted(map(int, os.listdir(self._folder)))

    def begin(self) -> None:
        shutil.rmtree(self._new, ignore_errors=True)
        os.mkdir(self._new)

    def accept(self, number: int) -> list[str]:
        """It replaces the loop's earlier record, and those of the loops inside it.

        Returns the folders that can be deleted, once the program has been sent on its way.
        """
        obsolete = []
        for each in self.numbers():
            if each >= number:
                obsolete.append(f"{self._new}-{os.urandom(4).hex()}")
                os.rename(os.path.join(self._folder, str(each)), obsolete[-1])
        os.rename(self._new, os.path.join(self._folder, str(number)))
        return obsolete

    def buffers(self) -> dict[str, Buffer]:
        return {
            f"loop{number}/{entry.name}": _buffer(entry.path)
            for number in self.numbers()
            for entry in sorted(os.scandir(f"{self._folder}/{number}"), key=lambda x: x.name)
        }


def _buffer(path: str) -> Buffer:
    # The parts of a complex array are numbered, and end in .real and .imag. They have no name.
    array = re.fullmatch(r"([\w.]+?)(-\d+)?\.npy", os.path.basename(path))
    names = dict.fromkeys((array[1].removeprefix("base."), array[1]) if array else ())
    return Buffer(os.path.getsize(path), partial(files.read_into, path), list(names))
