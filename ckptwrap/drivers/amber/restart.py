"""Amber's coordinate and restart files."""

import struct
from collections.abc import Sequence
from itertools import chain

from ckptwrap.drivers.amber import netcdf
from ckptwrap.drivers.amber.averages import fortran_exponent

_FIELD = 12  # characters, six to a line


class Restart:
    """A NetCDF restart file, which holds every bit of the coordinates and velocities."""

    def __init__(self, data: bytes) -> None:
        layout = netcdf.read_layout(data)
        if not layout or len(data) < layout.fixed_bytes or "coordinates" not in layout.variables:
            raise ValueError("not a whole NetCDF restart file")
        self.data = data
        self._layout = layout

    def values(self, name: str) -> list[float]:
        if not (variable := self._layout.variables.get(name)):
            return []
        code = "d" if variable.item_bytes == 8 else "f"
        count = variable.size // variable.item_bytes
        return list(struct.unpack_from(f">{count}{code}", self.data, variable.begin))

    def box(self) -> list[float]:
        return self.values("cell_lengths") + self.values("cell_angles")

    def with_coordinates(self, coordinates: Sequence[float]) -> "Restart":
        begin, size, *_ = self._layout.variables["coordinates"]
        packed = struct.pack(f">{size // 8}d", *coordinates)
        return Restart(self.data[:begin] + packed + self.data[begin + size :])

    def as_text(self) -> bytes:
        """The file that ntxo=1 would have given."""
        coordinates, velocities = self.values("coordinates"), self.values("velocities")
        count = f"{len(coordinates) // 3:5d}"
        time = fortran_exponent(self.values("time")[0], 15, 7) if velocities else ""
        title = self._layout.title.rstrip(b"\0").decode("latin-1").ljust(80)
        lines = [title if velocities else title[:4], count + time]  # a minimisation cuts it short
        for values in (coordinates, velocities, self.box()):
            fields = [f"{value:12.7f}" for value in values]
            fields = [field if len(field) == _FIELD else "*" * _FIELD for field in fields]
            lines += ("".join(fields[at : at + 6]) for at in range(0, len(fields), 6))
        return "".join(f"{line}\n" for line in lines).encode("latin-1")


def read_coordinates(path: str, atoms: int) -> tuple[list[float], list[float]]:
    """The coordinates and the box in a file of either format."""
    with open(path, "rb") as file:
        data = file.read()
    if netcdf.is_netcdf(data):
        restart = Restart(data)
        return restart.values("coordinates"), restart.box()
    lines = data.rstrip().splitlines()[2:]
    rows = -(-atoms // 2)
    box = _numbers(lines[-1]) if len(lines) in (rows + 1, 2 * rows + 1) else []
    right_angles = [90.0] * 3 if len(box) == 3 else []
    return list(chain.from_iterable(map(_numbers, lines[:rows]))), box + right_angles


def _numbers(line: bytes) -> list[float]:
    return [float(line[at : at + _FIELD]) for at in range(0, len(line.rstrip()), _FIELD)]
