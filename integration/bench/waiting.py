"""What --wall, --tasks and dump cost, beside py-spy and 3.15's sampler."""

import re
import time
from functools import partial

from support.command import perftramp
from support.formats import read_folded, weight_under
from support.install import python_with_tools, python_without_wheel
from support.lab import Lab
from support.machine import PROGRAMS
from support.matrix import HAS_SAMPLER

from .packages import py_spy
from .profilers import PerftrampWorker, PySpyWorker, SamplerWorker
from .table import heading, row
from .timing import Ratios, StartWorker, compare, with_env

DEFAULT_VERSIONS = ["3.11", "3.15"]
WORKLOAD = "django+200"
THREADS, TASKS = 100, 10_000
DUMPS, TASK_SECONDS = 11, 3
#: How often `record --wall` reads each thread.
RATE = 200


def profilers(version: str) -> dict[str, StartWorker]:
    found: dict[str, StartWorker] = {
        "`record`": PerftrampWorker,
        "`record --wall`": partial(PerftrampWorker, flags=["--wall"]),
    }
    if version in HAS_SAMPLER:
        found["`profiling.sampling -a`"] = partial(SamplerWorker, flags=["-a"], rate=RATE)
        return found
    for flags in ["--idle"], ["--idle", "--nonblocking"]:
        found[f"py-spy `{' '.join(flags)}`"] = partial(PySpyWorker, flags=flags, rate=RATE)
    return found


def sampler(version: str) -> list[object]:
    return [python_without_wheel(version), "-m", "profiling.sampling"]


def dump(lab: Lab, version: str) -> list[str]:
    process = lab.start(python_without_wheel(version), PROGRAMS / "waiters.py", "many", THREADS)
    process.read_line()

    def seconds(*command: object) -> float:
        start = time.perf_counter()
        out = lab.run(*command, process.pid).out
        assert f"{THREADS} threads" in out or out.count("wait") >= THREADS
        return time.perf_counter() - start

    name, other = "py-spy", [py_spy(), "dump", "--pid"]
    if version in HAS_SAMPLER:
        name, other = "`profiling.sampling`", [*sampler(version), "dump", "-a"]
    pairs = [(seconds(perftramp(), "dump"), seconds(*other)) for _ in range(DUMPS)]
    process.kill()
    own = Ratios([1000 * own for own, _ in pairs]).median
    return [f"{own:.0f} ms", name, str(Ratios([theirs / own for own, theirs in pairs]))]


def tasks(lab: Lab, version: str) -> list[str]:
    program = [python_without_wheel(version), PROGRAMS / "awaiters.py", "idle", "asyncio", TASKS]
    process = lab.start(*program)
    process.read_line()
    flags = ["--tasks", "-d", TASK_SECONDS, "-p", process.pid, "-o", "out.folded"]
    said = lab.run(perftramp(), "record", *flags).err
    rate, cost = re.search(r"greenlets was lowered to (\S+) .* takes (.*)", said).groups()
    found = weight_under(read_folded(lab.folder / "out.folded"), "forever", "Event.wait")
    theirs = ""
    if version in HAS_SAMPLER:
        flags = ["--async-aware", "--async-mode=all", "-d", TASK_SECONDS, "--collapsed"]
        said = lab.run(*sampler(version), "attach", *flags, process.pid, timeout=600).out
        theirs = re.search(r"Sample rate: (\S+)", said)[1]
    process.kill()
    return [rate, cost, f"{found / (1000 * TASK_SECONDS * TASKS):.1%}", theirs]


def read_time(lab: Lab, *program: object) -> float:
    """The milliseconds of CPU time that one reading of all tasks or greenlets takes."""
    process = lab.start(*program, TASKS)
    process.read_line()
    flags = ["--wall", "-d", TASK_SECONDS, "-p", process.pid, "-o", "out.folded"]
    said = lab.run(perftramp(), "record", *flags).err
    process.kill()
    return float(re.search(r"greenlets was lowered .* takes (\S+) ms", said)[1])


def greenlets(lab: Lab, version: str) -> list[str]:
    python = python_with_tools(version)
    of_tasks = read_time(lab, python, PROGRAMS / "awaiters.py", "idle", "asyncio")
    of_greenlets = read_time(lab, python, PROGRAMS / "switchers.py", "sleeping")
    return [f"{of_tasks:.1f} ms", f"{of_greenlets:.1f} ms", f"{of_greenlets / of_tasks:.2f}"]


def run(lab: Lab, versions: list[str]) -> None:
    heading(
        "Django beside 200 waiting threads, relative to no profiler.", "Python", "Profiler", "time"
    )
    for version in versions:
        found = compare(lab, version, WORKLOAD, profilers(version), with_env({}))
        for name, ratios in found.items():
            row(version, name, str(ratios))
    heading(f"A dump of {THREADS} threads.", "Python", "our time", "compared with", "times faster")
    for version in versions:
        row(version, *dump(lab, version))
    heading(
        f"{TASKS:,} suspended tasks.",
        *["Python", "reads a second", "one read", "of their time is found"],
        "`profiling.sampling`'s reads a second",
    )
    for version in versions:
        row(version, *tasks(lab, version))
    heading(f"One reading of {TASKS:,} of each.", "Python", "tasks", "gevent's greenlets", "ratio")
    for version in versions:
        row(version, *greenlets(lab, version))
