"""The MATLAB helpers beside `save`, in Octave."""

import os
import subprocess
import sys
from pathlib import Path

from measure import CKPTWRAP, TOP, medians, row

WORKSPACE = "for n = 1:4, fields.(sprintf('f%d', n)) = rand(2^12, 2^13); end"
SAVING = f"""
if ~ckpt_resuming()
  {WORKSPACE}
end
lost = 0;
for k = ckpt_range(1:10000)
  if exist('resumed', 'file'), lost = numel(fields.f4); break; end
  pause(0.03);
  started = tic;
  ckpt_point(k);
  if toc(started) > 0.1, lost = toc(started); break; end
end
printf("%.9g\\n", lost); fflush(stdout);
while ~exist('resumed', 'file'), pause(0.05); end
"""


def octave_command():
    """It runs script.m, in the environment that comes with it."""
    home = subprocess.check_output([sys.executable, TOP / "tests/conda.py", "octave"], text=True)
    return [f"{home.strip()}/bin/octave-cli", "script.m"], os.environ | {
        "OCTAVE_HOME": home.strip()
    }


def octave(source, *wrapper):
    Path("script.m").write_text(source)
    program, environment = octave_command()
    command = [*wrapper, *program]
    return subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    )


def timed(statement, setup, *wrapper):
    source = f"{setup};\nstarted = tic;\n{statement};\ndisp(toc(started));"
    return float(octave(source, *wrapper).communicate()[0])


def checkpoint():
    """How long the script stands still. The checkpoint is then proved by resuming from it."""
    for name in ("resumed", "m.ckpt"):
        Path(name).unlink(missing_ok=True)
    wrapper = CKPTWRAP, "run", "--checkpoint", "m.ckpt", "--grace", "0.1", "--every", "5s", "--"
    job = octave(SAVING, *wrapper)
    lost = float(job.stdout.readline())
    while '"resumable"' not in subprocess.getoutput(f"{CKPTWRAP} status --json m.ckpt"):
        assert job.poll() is None
    job.kill()
    job.wait()
    Path("resumed").touch()
    assert float(octave(SAVING, *wrapper).communicate()[0]) == 2**25
    return lost


def saving():
    # It takes most of a minute, so it is timed once.
    slow = timed("save('-v7', 'peer.mat', 'fields')", WORKSPACE)
    fast, own = medians(
        3, lambda: timed("save('-v6', 'peer.mat', 'fields')", WORKSPACE), checkpoint
    )
    ratios = f"1/{slow / own:.0f} of `save -v7`, {own / fast:.2f} times `save -v6`"
    row("time that the script stands still, saving 1 GiB", f"{own:.2f} s: {ratios}")


def idle():
    loop = "for k = {}(1:20000)\n{}\nend"
    bare, wrapped = medians(
        5,
        lambda: timed(loop.format("", ""), "1"),
        lambda: timed(loop.format("ckpt_range", "ckpt_point(k);"), "1", CKPTWRAP, "run", "--"),
    )
    each = (wrapped - bare) / 20000
    row("a `ckpt_point` with nothing to do", f"{each * 1e6:.0f} µs, {each / 0.01:.2%} of 10 ms")


MEASURES = saving, idle
