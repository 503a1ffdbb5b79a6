"""Each job's life on a time line."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure

from ckptwrap.files import replacing
from ckptwrap.submission.logs.accounts import Account, spans
from ckptwrap.submission.logs.reports import label

_BARS = {
    "waiting": ("waiting", "#dddddd"),
    "kept": ("kept", "#0072b2"),
    "lost": ("lost", "#d55e00"),
    "unknown": ("not shown by the log", "#9ed3f0"),
    "failed": ("failed", "#cc79a7"),
    "running": ("present run", "#009e73"),
    "held": ("held", "#f0c800"),
}
_MARKS = {"checkpoint": ("o", "white"), "eviction": ("v", "black"), "hold": ("s", "#f0c800")}
_UNITS = ("days", 86400), ("hours", 3600), ("minutes", 60), ("seconds", 1)
_MOST_LABELS = 60
_SPARSE = 5


def draw(accounts: list[Account], path: str, form: str) -> None:
    jobs = [account.job for account in accounts]
    first = min((job.first for job in jobs), default=0)
    span = max((job.last - first for job in jobs), default=0)
    longest = max((job.last - job.first for job in jobs), default=0)
    # Jobs that ran weeks apart would be specks on one calendar.
    is_aligned = span > _SPARSE * longest
    span = longest if is_aligned else span
    unit, scale = next(each for each in _UNITS if span >= 4 * each[1] or each[1] == 1)

    bars: dict[str, list[tuple[int, float, float]]] = {name: [] for name in _BARS}
    marks: dict[str, list[tuple[float, int]]] = {name: [] for name in _MARKS}
    for row, account in enumerate(accounts):
        job = account.job
        zero = job.first if is_aligned else first
        for name, start, end in (("waiting", job.first, job.last), *spans(job, account.entries)):
            if end > start:
                bars[name].append((row, (start - zero) / scale, (end - zero) / scale))
        if len(jobs) <= _MOST_LABELS:
            for name, times in _moments(account).items():
                marks[name] += [((time - zero) / scale, row) for time in times]

    figure = Figure((9, 1.4 + 0.28 * min(len(jobs), _MOST_LABELS)), layout="constrained")
    axes = figure.subplots()
    _draw_bars(axes, bars, 0.3 if len(jobs) <= _MOST_LABELS else 0.5)
    for name, (shape, colour) in _MARKS.items():
        if marks[name]:
            x, y = zip(*marks[name], strict=True)
            axes.plot(x, y, shape, color="black", mfc=colour, ms=5, mew=0.6, label=name)
    rows = range(0, len(jobs), -(-len(jobs) // _MOST_LABELS) or 1)
    axes.set_yticks(rows, [label(jobs[row]) for row in rows], parse_math=False)
    axes.set_ylim(max(len(jobs), 1) - 0.4, -0.6)
    axes.set_xlim(0, max(span / scale, 1) * 1.02)
    axes.set_xlabel(f"{unit} since {'the job' if is_aligned else 'the first job'} was submitted")
    axes.spines[["top", "right"]].set_visible(False)
    if axes.get_legend_handles_labels()[0]:
        figure.legend(loc="outside upper center", ncols=5, frameon=False)
    with replacing(path, 0o666) as descriptor, open(descriptor, "wb", closefd=False) as file:
        figure.savefig(file, format=form, dpi=110)


def _moments(account: Account) -> dict[str, list[int]]:
    return {
        "checkpoint": [time for entry in account.entries for time in entry.checkpoints],
        "eviction": [run.end for run in account.job.runs if run.is_eviction],
        "hold": [hold.start for hold in account.job.holds],
    }


def _draw_bars(axes: Axes, bars: dict[str, list[tuple[int, float, float]]], half: float) -> None:
    for name, (title, colour) in _BARS.items():
        if bars[name]:
            row, start, end = np.array(bars[name]).T
            corners = (start, row - half), (end, row - half), (end, row + half), (start, row + half)
            boxes: Any = np.array(corners).transpose(2, 0, 1)  # far faster than a list of boxes
            axes.add_collection(PolyCollection(boxes, facecolor=colour, label=title))
