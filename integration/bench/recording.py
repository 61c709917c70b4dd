"""Wall time of a program while it is profiled at 999 Hz, relative to no profiler."""

from functools import partial

from support.lab import Lab
from support.matrix import BUILTIN_JITDUMP, BUILTIN_SUPPORT

from .profilers import BuiltinJitdumpWorker, PerftrampWorker, PySpyWorker
from .table import heading, mark_if_missed, row
from .timing import WORKLOADS, Ratios, StartWorker, compare, with_env

DEFAULT_VERSIONS = ["3.9", "3.11", "3.13"]
OURS, NATIVE = "`perftramp record`", "py-spy `--native`"
#: The target, which applies to 3.9.
MAX_RATIO = 1.05


def variants(version: str) -> dict[str, StartWorker]:
    if version in BUILTIN_JITDUMP:
        return {"`-X perf_jit`, `dwarf,65528`": BuiltinJitdumpWorker}
    if version in BUILTIN_SUPPORT:
        return {OURS: PerftrampWorker}
    return {
        OURS: PerftrampWorker,
        "py-spy `--nonblocking`": partial(PySpyWorker, flags=["--nonblocking"]),
        "py-spy": PySpyWorker,
        NATIVE: partial(PySpyWorker, flags=["--native"]),
    }


def is_met(ratios: dict[str, Ratios]) -> bool:
    return ratios[OURS].median < min(MAX_RATIO, ratios[NATIVE].median)


def run(lab: Lab, versions: list[str]) -> None:
    heading("Time under a profiler, relative to time without.", "Python", "Profiler", *WORKLOADS)
    for version in versions:
        found = [compare(lab, version, it, variants(version), with_env({})) for it in WORKLOADS]
        for name in variants(version):
            has_target = (version, name) == ("3.9", OURS)
            cells = [mark_if_missed(str(it[name]), not has_target or is_met(it)) for it in found]
            row(version, name, *cells)
