"""Wall time with names on and no profiler running, over that with names off."""

from support.lab import DEEP, MAP, Lab
from support.matrix import BUILTIN_SUPPORT

from .table import heading, row
from .timing import WORKLOADS, compare, with_env

DEFAULT_VERSIONS = ["3.9", "3.11", *BUILTIN_SUPPORT]
PYPERFORMANCE = ["richards", "deltablue", "raytrace", "nbody", "coroutines"]
MODES = {"mixed": with_env(MAP.env), "deep": with_env(DEEP.env)}


def run(lab: Lab, versions: list[str]) -> None:
    ways = {it: {"own": MODES["mixed"]} if it in BUILTIN_SUPPORT else MODES for it in versions}
    columns = [f"{version} {name}" for version in versions for name in ways[version]]
    heading("Time with names on, over time with names off.", "Workload", *columns)
    for workload in *WORKLOADS, *(f"pyperformance:{it}" for it in PYPERFORMANCE):
        found = [compare(lab, it, workload, ways[it], with_env({})) for it in versions]
        row(workload.rpartition(":")[2], *(str(it) for each in found for it in each.values()))
