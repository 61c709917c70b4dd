"""CPU time and memory of `perftramp report`, beside the `perf script` that it runs."""

import os
import re
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from support.command import perftramp
from support.install import PROGRAMS, python_with_wheel
from support.lab import DEEP, Lab

from .packages import needed_by
from .table import heading, row

DEFAULT_VERSIONS = ["debian"]
#: A format without a timeline, and one with a timeline.
FORMATS = ["svg", "firefox"]
RATE, SECONDS = 20_000, 50


def record(lab: Lab, version: str) -> None:
    perf = ["perf", "record", "-m", "64M", "-e", "cpu-clock", "-F", RATE, *DEEP.record]
    program = [python_with_wheel(version), PROGRAMS / "django_loop.py", SECONDS]
    env = {**DEEP.env, "PYTHONPATH": needed_by("django", version)[0]}
    lab.run(*perf, "-o", "perf.data", "--", *program, env=env, timeout=20 * SECONDS)


def measure(process: subprocess.Popen) -> tuple[float, float, float]:
    """Return the process's CPU seconds, those of its children, and its peak memory in megabytes."""
    folder, peak = Path("/proc", str(process.pid)), 0
    # The process is left as a zombie so that its times can be read. Its memory must be polled.
    while not os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT | os.WNOHANG):
        with suppress(IndexError):
            peak = int(re.findall(r"VmHWM:\s*(\d+)", (folder / "status").read_text())[0])
        time.sleep(0.01)
    fields = (folder / "stat").read_text().rpartition(")")[2].split()
    seconds = [int(ticks) / os.sysconf("SC_CLK_TCK") for ticks in fields[11:15]]
    return sum(seconds[:2]), sum(seconds[2:]), peak / 1024


def run(lab: Lab, versions: list[str]) -> None:
    heading(
        "A report on Django in deep mode; one run each.",
        *["Python", "Format", "samples", "our CPU time", "perf's", "ratio", "our peak memory"],
    )
    for version in versions:
        record(lab, version)
        for name in FORMATS:
            process = lab.start(perftramp(version), "report", "--format", name, "-o", "result")
            own, perf, peak = measure(process)
            samples = int(re.search(r"(\d+) samples, ", process.finish().err)[1])
            share = f"{own / perf:.1%}"
            cells = [f"{samples:,}", f"{own:.1f} s", f"{perf:.0f} s", share, f"{peak:.0f} MB"]
            row(version, f"`{name}`", *cells)
