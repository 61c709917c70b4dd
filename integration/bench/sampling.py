"""What a long `perftramp record` of Django loses, holds in memory, and takes to finish."""

import re
import time
from pathlib import Path

from support.command import perftramp
from support.install import PROGRAMS, python_with_wheel
from support.lab import Lab

from .packages import needed_by
from .table import heading, row

DEFAULT_VERSIONS = ["3.11"]
#: Samples per second, and seconds.
RUNS = [(999, 60), (10_000, 100)]


def measure(lab: Lab, version: str, rate: int, seconds: int) -> list[str]:
    program = [python_with_wheel(version), PROGRAMS / "django_loop.py", seconds]
    env = {"PYTHONPATH": needed_by("django", version)[0]}
    record = lab.start(perftramp(version), "record", "-F", rate, "--", *program, env=env)
    running, own = Path("/proc", record.read_line(), "exe"), Path("/proc", str(record.pid))
    record.write_line()
    record.write_line("end")
    peak = ticks = 0
    ended = None
    while record.poll() is None:
        ended = ended or (None if running.exists() else time.perf_counter())
        peak = max([peak, *map(int, re.findall(r"VmHWM:\s*(\d+)", (own / "status").read_text()))])
        ticks = sum(map(int, (own / "stat").read_text().split()[13:15]))
        time.sleep(0.01)
    delay, said = time.perf_counter() - ended, record.finish().err
    samples, cpu = map(float, re.search(r"(\d+) samples, ([\d.]+) s", said).groups())
    lost = re.search(r"lost (\d+) samples", said)
    return [
        f"{samples:,.0f}",
        f"{samples / cpu:,.0f}",
        lost[1] if lost else "under 1%",
        f"{ticks / cpu:.0f}%",
        f"{peak / 1024:.0f} MB",
        f"{delay:.2f} s",
    ]


def run(lab: Lab, versions: list[str]) -> None:
    heading(
        "One run each.",
        *["Python", "Rate", "samples", "samples per CPU second", "lost", "our share of a CPU"],
        *["our peak memory", "from its end to ours"],
    )
    for version in versions:
        for rate, seconds in RUNS:
            row(version, f"{rate:,} Hz for {seconds} s", *measure(lab, version, rate, seconds))
