"""The files that a program's agent has claimed in its journal: undoing them, and restoring them."""

import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import suppress

from ckptwrap.agents import journal
from ckptwrap.messages import say
from ckptwrap.store.reader import Reader
from ckptwrap.store.records import Step
from ckptwrap.supervisor.workspace import remove

_SEAL, _CUTS = "sealed", "cut"


class Claims:
    """Jobs in one folder often append to one file, so no line is ever cut without a trace."""

    def __init__(self, folder: str, checkpoint: str, private: bool) -> None:
        self._journal = journal.Journal(folder, os.getcwd())
        self._folder = self._journal.folder
        self._checkpoint, self._private = checkpoint, private

    def names(self) -> set[str]:
        return {name for _, name, _ in self._journal.since_start()}

    def all_names(self) -> set[str]:
        return {name for kind, name, _ in self._journal.records() if kind != journal.START}

    def removed(self) -> set[str]:
        """What was there before the job, and is gone."""
        first = {name: kind for kind, name, _ in reversed(self._journal.since_start())}
        old = (n for n, kind in first.items() if kind not in (journal.ABSENT, journal.NEW_LOG))
        return {name for name in old if not os.path.lexists(name)}

    def appended(self) -> set[str]:
        return _only_appended(self._journal.since_start())

    def mark_start(self) -> None:
        """What has been claimed so far belongs to the set-up."""
        self._journal.add([(journal.START, "", "")])

    def seal(self, generation: int) -> None:
        """The program has written nothing since that commit."""
        with suppress(OSError), open(os.path.join(self._folder, _SEAL), "w") as file:
            file.write(str(generation))

    def _break_seal(self) -> str:
        path = os.path.join(self._folder, _SEAL)
        with suppress(FileNotFoundError), open(path) as file:
            os.unlink(path)
            return file.read()
        return ""

    def roll_back(self, spare: Collection[str] = ()) -> None:
        """It can be repeated after a crash."""
        self._break_seal()
        records = self._journal.records()
        for name in _only_appended(records).difference(spare):
            self._keep_lines(name)
        for kind, name, detail in reversed(records):
            if name not in spare and kind != journal.START:
                self._undo(kind, name, detail)
        self._journal.replace([each for each in records if each[1] in spare])
        for kind, name, detail in records:
            if kind == journal.COPY and name not in spare:
                remove(os.path.join(self._folder, detail))

    def _undo(self, kind: str, name: str, detail: str) -> None:
        if kind in (journal.ABSENT, journal.NEW_LOG):
            remove(name)
        elif kind == journal.FOLDER:
            os.makedirs(name, exist_ok=True)
        elif kind == journal.LENGTH:
            if os.path.isfile(name) and os.path.getsize(name) > int(detail):
                os.truncate(name, int(detail))
        else:
            copy = os.path.join(self._folder, detail)
            os.makedirs(os.path.dirname(name) or os.curdir, exist_ok=True)
            with suppress(shutil.SameFileError):
                if os.path.islink(name) or os.path.islink(copy):
                    remove(name)
                shutil.copy2(copy, name, follow_symlinks=False)

    def prepare_restore(self, store: Reader, step: Step, generation: int, undo: bool) -> set[str]:
        """Claims the step's files, and returns those that must be left as they are."""
        is_sealed = self._break_seal() == str(generation)
        saved = {entry.name: entry for entry in step.files}
        if undo:
            self.roll_back(spare=saved)
        left = set()
        for name in (*saved, *step.removed):
            how = "rewrite" if name in saved else "unlink"
            if name in step.appended and name in saved:
                shared = store.shared_length(saved[name])
                if is_sealed and shared == saved[name].size:
                    left.add(name)  # anything after that is a neighbour's
                elif os.path.isfile(name) and os.path.getsize(name) > shared:
                    self._keep_lines(name)
                how = "append"
            self._journal.note(name, how)
        return left

    def _keep_lines(self, name: str) -> None:
        if os.path.isfile(name) and not (self._private and not os.path.isabs(name)):
            cuts = journal.Journal(os.path.join(self._folder, _CUTS), os.getcwd())
            cuts.add([(journal.COPY, name, cuts.keep_copy(name))])

    def _lost_lines(self) -> Iterator[tuple[str, bytes]]:
        cuts = journal.Journal(os.path.join(self._folder, _CUTS), os.getcwd())
        present: dict[str, set[int]] = {}
        for _, name, copy in cuts.records():
            if name not in present:
                present[name] = set()
                with suppress(FileNotFoundError), open(name, "rb") as file:
                    present[name].update(map(hash, file))
            with open(os.path.join(cuts.folder, copy), "rb") as file:
                for line in file:
                    if line.endswith(b"\n") and hash(line) not in present[name]:
                        present[name].add(hash(line))
                        yield name, line

    def discard(self) -> None:
        """The job is over. Lines that were cut, and not written again, are handed back."""
        path, names = f"{self._checkpoint}.cut", set()
        if lost := list(self._lost_lines()):
            with open(path, "ab") as file:
                file.writelines(os.fsencode(f"{name}: ") + line for name, line in lost)
            names = {name for name, _ in lost}
        for name in sorted(names):
            say(f"lines were cut from {name} that may be another job's; they are in {path}")
        shutil.rmtree(self._folder, ignore_errors=True)


def _only_appended(records: list[journal.Record]) -> set[str]:
    others = {name for kind, name, _ in records if kind not in journal.APPENDED}
    return {name for _, name, _ in records} - others
