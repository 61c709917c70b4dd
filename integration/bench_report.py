"""Measures `perftramp report` beside the `perf script` that it runs.

    python3 integration/bench_report.py PERFTRAMP PERF.DATA

For each format it prints the CPU time of perftramp itself, that of its children, and perftramp's
own peak memory. docs/command.md says how to make a recording of a million samples.
"""

import os
import re
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import List, Tuple

FORMATS = ["table", "svg", "folded", "pprof", "speedscope", "firefox"]


def measure(command: List[str]) -> Tuple[float, float, float]:
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    folder, peak = Path("/proc", str(process.pid)), 0
    # The process stays a zombie, whose times can be read. Its memory cannot, so that is watched.
    while not os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT | os.WNOHANG):
        with suppress(IndexError):
            peak = int(re.findall(r"VmHWM:\s*(\d+)", (folder / "status").read_text())[0])
        time.sleep(0.01)
    fields = (folder / "stat").read_text().rpartition(")")[2].split()
    seconds = [int(ticks) / os.sysconf("SC_CLK_TCK") for ticks in fields[11:15]]
    if process.wait() != 0:
        raise SystemExit("the report failed")
    return sum(seconds[:2]), sum(seconds[2:]), peak / 1024


def main() -> None:
    program, recording, *formats = sys.argv[1:]
    for name in formats or FORMATS:
        own, perf, peak = measure([program, "report", recording, "--format", name])
        print(f"{name:11} {own:5.2f} s, perf {perf:6.2f} s: {own / perf:5.1%}, {peak:4.0f} MB")


if __name__ == "__main__":
    main()
