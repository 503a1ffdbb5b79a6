"""Reads Amber's outputs for the tests, sharing no code with the driver."""

import re
import subprocess

NUMBER = r"-?\d+\.\d+(?:E[-+]\d+)?"


def results(mdout):
    """The results section, without the lines that Amber and ckptwrap mark as incidental."""
    text = mdout.read_text(errors="replace")
    body = text[text.index("4.  RESULTS") : text.index("5.  TIMINGS")]
    return "".join(line for line in body.splitlines(keepends=True) if not line.startswith("|"))


def records(mdout):
    """The results section, less the blocks of averages and fluctuations."""
    return re.sub(r"(?s) +A V E R A G E S.*?F L U C T.*?-{70}", "", results(mdout))


def statistics(mdout):
    """Every number in the blocks of averages and fluctuations."""
    blocks = re.findall(r"(?s)A V E R A G E S.*?F L U C T.*?-{70}", results(mdout))
    return [float(each) for each in re.findall(rf"{NUMBER}|\d+(?= S T E P S)", "".join(blocks))]


def steps_and_times(mdout):
    found = re.findall(r"NSTEP = *(\d+) +TIME\(PS\) = *(\S+)", records(mdout))
    return [(int(step), float(time)) for step, time in found]


def series(mdout, label):
    return [
        float(each) for each in re.findall(rf"{re.escape(label)} *= *({NUMBER})", records(mdout))
    ]


def netcdf_values(path, variable, env):
    command = ["ncdump", "-p", "9,17", "-v", variable, path]
    text = subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout
    data = text.partition("data:")[2].partition("=")[2].partition(";")[0]
    return [float(each) for each in data.split(",")]


def cpptraj(folder, env, script):
    result = subprocess.run(
        ["cpptraj"], input=script + "\nrun\n", cwd=folder, env=env, capture_output=True, text=True
    )
    assert result.returncode == 0 and "Error" not in result.stderr, result.stderr
    return result.stdout


def last_step(text):
    return max(map(int, re.findall(r"NSTEP = *(\d+) ", text)), default=0)
