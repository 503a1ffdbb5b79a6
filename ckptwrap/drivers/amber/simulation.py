"""What the user asked Amber to do: the run's settings, and the files that it reads and writes."""

import os

from ckptwrap.drivers.amber import Unsupported, modes
from ckptwrap.drivers.amber.command import Command
from ckptwrap.drivers.amber.mdin import Mdin

FRAME_PERIODS = {"-x": "ntwx", "-v": "ntwv", "-frc": "ntwf"}
_WRITTEN_REDIRECTIONS = ("DUMPAVE", "LISTIN", "LISTOUT")
_MOST_NUMBERED_RESTARTS = 100_000


class Simulation:
    """Files are keyed by their flag, or by their keyword in mdin."""

    def __init__(self, command: Command) -> None:
        self.command = command
        self.mdin = mdin = Mdin(command.names["-i"])
        names = command.names | mdin.redirections

        read = ["-i", "-p", "-c", *(["-ref"] if modes.uses_reference(mdin) else [])]
        read += mdin.redirections.keys() - _WRITTEN_REDIRECTIONS
        self.inputs = {key: names[key] for key in read}

        periods = FRAME_PERIODS | {"-e": "ntwe"}
        written = ["-o", "-r", "-inf", *(key for key in periods if mdin.integer(periods[key]) > 0)]
        written += [key for key in _WRITTEN_REDIRECTIONS if names.get(key, "POUT") != "POUT"]
        # What goes to /dev/null and the like is left to Amber.
        self.outputs = {
            key: names[key]
            for key in written
            if os.path.isfile(names[key]) or not os.path.exists(names[key])
        }

    def numbered_restarts(self) -> list[str]:
        period, steps = -self.mdin.integer("ntwr"), self.mdin.steps
        if period <= 0 or "-r" not in self.outputs:
            return []
        if steps // period > _MOST_NUMBERED_RESTARTS:
            raise Unsupported(f"over {_MOST_NUMBERED_RESTARTS} restart files; change ntwr")
        return [f"{self.outputs['-r']}_{step}" for step in (*range(period, steps, period), steps)]

    def check(self) -> None:
        """Raise Unsupported unless the run can be resumed."""
        modes.check(self.mdin, self.command)
        if self.outputs.get("-o", "stdout") == "stdout":
            raise Unsupported("an mdout that is not a file; name one with -o")
        if len(set(map(os.path.realpath, self.outputs.values()))) < len(self.outputs):
            raise Unsupported("two outputs with one name; give each its own")
