"""Lossy checkpoints of 128 MiB of float64, beside zfp and SZ3. It also draws docs/lossy.svg."""

import io
import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import fields
import matplotlib.pyplot as plot
import numpy
import pysz
import zfpy
from measure import RUN, TOP, clear, medians, row, slot_environment

from ckptwrap.store import layout, npy, numeric

KINDS = fields.turbulent, fields.smooth, fields.particles
LINK_RATE = 100e6
SCRIPT = """\
import os, time, numpy
field = numpy.load("../field.npy")
print(flush=True)
while not os.path.exists("../go on"):
    time.sleep(0.001)
print(abs(field - numpy.load("../field.npy")).max())
"""


def _ours(field, tolerance):
    header = io.BytesIO()
    numpy.lib.format.write_array_header_1_0(
        header, numpy.lib.format.header_data_from_array_1_0(field)
    )
    form, data, step = npy.form(header.getvalue()), field.data.cast("B"), layout.MOST_CHUNK_BYTES
    chunks = (data[start : start + step] for start in range(0, len(data), step))
    return sum(len(numeric.pack_within(each, form, tolerance)) for each in chunks)


def _zfp(field, tolerance):
    return len(zfpy.compress_numpy(field, tolerance=tolerance))


def _sz3(field, tolerance):
    settings = pysz.szConfig()
    settings.errorBoundMode, settings.absErrorBound = pysz.szErrorBoundMode.ABS, tolerance
    return len(pysz.sz.compress(field, settings)[0])


def _timed(codec, *arguments):
    started = time.perf_counter()
    size = codec(*arguments)
    return time.perf_counter() - started, size


def codecs():
    """On one thread. The peers get particles as three long rows, which suits them best."""
    row(
        "data",
        "t",
        "ratio",
        "MiB/s",
        "times zfp's speed",
        "times SZ3's speed",
        "zfp's size / ours",
        "SZ3's size / ours",
    )
    for kind in KINDS:
        field = kind()
        theirs = field if field.ndim == 3 else field.T.ravel()
        for digits in (2, 4, 6, 8):
            error = 10.0**-digits
            (taken, size), zfp, sz3 = medians(
                3,
                partial(_timed, _ours, field, error),
                partial(_timed, _zfp, theirs, error),
                partial(_timed, _sz3, theirs, error),
            )
            speeds = (
                f"{field.nbytes / 2**20 / taken:.0f}",
                f"{zfp[0] / taken:.1f}",
                f"{sz3[0] / taken:.1f}",
            )
            sizes = f"{zfp[1] / size:.2f}", f"{sz3[1] / size:.2f}"
            row(kind.__name__, str(digits), f"{field.nbytes / size:.1f}", *speeds, *sizes)


def _through_link(digits):
    """SIGTERM to exit, plus what the link needs for the file. A resume checks the bound."""
    error = 0.0 if digits is None else 10.0**-digits
    options = ["--lossy", "field", "--tolerance", str(error)] if error else []
    clear("job.ckpt", "../go on")
    command = [*RUN, *options, "--", sys.executable, "script.py"]
    settings = {"env": slot_environment(RequestCpus=1), "stderr": subprocess.DEVNULL}
    job = subprocess.Popen(command, stdout=subprocess.PIPE, stdin=subprocess.DEVNULL, **settings)
    job.stdout.readline()
    started = time.perf_counter()
    job.send_signal(signal.SIGTERM)
    assert job.wait() == 85
    taken, size = time.perf_counter() - started, Path("job.ckpt").stat().st_size
    Path("../go on").touch()
    assert float(subprocess.check_output(command, **settings)) <= error
    return taken + size / LINK_RATE, size


def link():
    Path("sandbox").mkdir()
    os.chdir("sandbox")
    Path("script.py").write_text(SCRIPT)
    figure, (sizes, times) = plot.subplots(1, 2, figsize=(8, 3.2), layout="constrained")
    row("data", "lossless", *(f"t = {digits}" for digits in range(9)))
    for kind in KINDS:
        field = kind()
        numpy.save("../field.npy", field)
        exact, *rounded = medians(3, *(partial(_through_link, t) for t in (None, *range(9))))
        shares = [taken / exact[0] for taken, _ in rounded]
        lossless = f"{exact[0]:.2f} s, {exact[1] / field.nbytes:.0%} of the bytes"
        row(kind.__name__, lossless, *(f"{each:.2f}" for each in shares))
        sizes.plot([100 * size / field.nbytes for _, size in rounded], "o-", label=kind.__name__)
        times.plot(shares, "o-")
    times.axhline(0.4, color="grey", linestyle=":")
    sizes.set(ylabel="size, % of the array", ylim=0)
    times.set(ylabel="time at 100 MB/s, against lossless", ylim=(0, 1))
    figure.supxlabel("t, for a tolerance of $10^{-t}$", fontsize="medium")
    sizes.legend()
    with plot.rc_context({"svg.fonttype": "none", "svg.hashsalt": "ckptwrap"}):
        figure.savefig(TOP / "docs/lossy.svg", metadata={"Date": None})


MEASURES = codecs, link
