"""Describes the machine and the tools that the benchmarks run on."""

import os
import re
from pathlib import Path

from support.machine import provisioned, run_tool


def description() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[1]
    tools = [provisioned("perf/system"), "valgrind"]
    versions = ", ".join(run_tool([tool, "--version"]).strip() for tool in tools)
    return f"{len(os.sched_getaffinity(0))} x {model}, Linux {os.uname().release}, {versions}"


def load() -> float:
    return os.getloadavg()[0]
