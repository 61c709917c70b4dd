"""CPU time of `perftramp report` on stock recordings, beside `perf script` and samply."""

import re
import subprocess

from support.command import perftramp
from support.install import python_with_wheel
from support.lab import DEEP, MIXED, Lab, Setup
from support.machine import PROGRAMS, provisioned

from .packages import needed_by
from .table import heading, row
from .timing import Ratios
from .usage import cpu_seconds_of_children

DEFAULT_VERSIONS = ["3.11"]
SECONDS, ROUNDS = 20, 3


def record(lab: Lab, version: str, setup: Setup, rate: int) -> None:
    perf = ["perf", "record", "-m", "64M", "-e", "cpu-clock", "-F", rate, *setup.record]
    program = [python_with_wheel(version), PROGRAMS / "django_loop.py", SECONDS]
    env = {**setup.env, "PYTHONPATH": needed_by("django", version)[0]}
    lab.run(*perf, "-o", "perf.data", "--", *program, env=env, timeout=20 * SECONDS)


def cpu_seconds(lab: Lab, *command: object) -> float:
    before = cpu_seconds_of_children()
    assert lab.start(*command, stdout=subprocess.DEVNULL).wait() == 0
    return cpu_seconds_of_children() - before


def run(lab: Lab, versions: list[str]) -> None:
    heading(
        f"Reading a stock recording of {SECONDS} s of Django.",
        *["Python", "Mode", "samples", "our CPU time", "compared with", "times faster"],
    )
    script = ["perf", "script", "--no-inline", "--max-stack=1000", "-F", "comm,tid,ip,sym,dso"]
    samply = [provisioned("samply"), "import", "--save-only", "-o", "samply.json", "perf.data"]
    for version in versions:
        ours = [perftramp(version), "report", "-o", "flame.svg"]
        for mode, setup, rate, name, other in [
            ("deep", DEEP, 999, "`perf script`", [*script, "-i", "perf.data"]),
            ("mixed", MIXED, 499, "samply", samply),
        ]:
            record(lab, version, setup, rate)
            samples = int(re.search(r"(\d+) samples, ", lab.run(*ours).err)[1])
            pairs = [(cpu_seconds(lab, *ours), cpu_seconds(lab, *other)) for _ in range(ROUNDS)]
            faster = Ratios([theirs / own for own, theirs in pairs])
            fastest = min(own for own, _ in pairs)
            row(version, mode, f"{samples:,}", f"{fastest:.2f} s", name, str(faster))
