"""Wall time of a program while it is profiled at 999 Hz, over that with no profiler."""

from functools import partial

from support.lab import Lab
from support.matrix import BUILTIN_JITDUMP, BUILTIN_SUPPORT

from .profilers import OwnJitdump, Recorded, Spied
from .table import heading, judged, row
from .timing import WORKLOADS, Ratios, Way, compare, with_env

DEFAULT_VERSIONS = ["3.9", "3.11", "3.13"]
OURS, NATIVE = "`perftramp record`", "py-spy `--native`"
#: On 3.9.
MOST = 1.05


def ways(version: str) -> dict[str, Way]:
    if version in BUILTIN_JITDUMP:
        return {"`-X perf_jit`, `dwarf,65528`": OwnJitdump}
    if version in BUILTIN_SUPPORT:
        return {OURS: Recorded}
    return {
        OURS: Recorded,
        "py-spy `--nonblocking`": partial(Spied, flags=["--nonblocking"]),
        "py-spy": Spied,
        NATIVE: partial(Spied, flags=["--native"]),
    }


def is_met(ratios: dict[str, Ratios]) -> bool:
    return ratios[OURS].median < min(MOST, ratios[NATIVE].median)


def run(lab: Lab, versions: list[str]) -> None:
    heading("Time under a profiler, over time without.", "Python", "Profiler", *WORKLOADS)
    for version in versions:
        found = [compare(lab, version, it, ways(version), with_env({})) for it in WORKLOADS]
        for name in ways(version):
            has_target = (version, name) == ("3.9", OURS)
            cells = [judged(str(it[name]), not has_target or is_met(it)) for it in found]
            row(version, name, *cells)
