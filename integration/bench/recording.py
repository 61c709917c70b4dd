"""Wall time of a program while it is profiled at 999 Hz, relative to no profiler."""

from functools import partial

from support.lab import Lab
from support.matrix import BUILTIN_JITDUMP, HAS_SAMPLER, INLINES_CALLS

from .profilers import BuiltinJitdumpWorker, PerftrampWorker, PySpyWorker, SamplerWorker
from .table import heading, row
from .timing import WITH_PASS_THROUGH_HOOK, WORKLOADS, StartWorker, compare, with_env

DEFAULT_VERSIONS = ["3.6", "3.9", "3.11", "3.15"]
PY_SPY = {
    "py-spy `--nonblocking`": partial(PySpyWorker, flags=["--nonblocking"]),
    "py-spy": PySpyWorker,
    "py-spy `--native`": partial(PySpyWorker, flags=["--native"]),
}


def variants(version: str) -> dict[str, StartWorker]:
    """Return ours, and what the interpreter offers, or else py-spy."""
    others: dict[str, StartWorker] = {}
    if version in BUILTIN_JITDUMP:
        others["`-X perf_jit`, `dwarf,65528`"] = BuiltinJitdumpWorker
    if version in HAS_SAMPLER:
        others["`profiling.sampling`"] = SamplerWorker
    hook = {"a pass-through hook alone": WITH_PASS_THROUGH_HOOK} if version in INLINES_CALLS else {}
    return {**hook, "`perftramp record`": PerftrampWorker, **(others or PY_SPY)}


def run(lab: Lab, versions: list[str]) -> None:
    heading("Time under a profiler, relative to time without.", "Python", "Profiler", *WORKLOADS)
    for version in versions:
        found = [compare(lab, version, it, variants(version), with_env({})) for it in WORKLOADS]
        for name in variants(version):
            row(version, name, *(str(it[name]) for it in found))
