"""Wall time of the warm Django loop in flat mode, relative to mixed mode."""

from support.lab import FLAT, MAP, Lab

from .table import heading, row
from .timing import Worker, compare, with_env

DEFAULT_VERSIONS = ["3.9", "3.11", "debian"]
#: Code without a loop gets its evaluator copy at its 1000th call.
WARM_UP_REQUESTS = 1000


def warm(lab: Lab, version: str, workload: str) -> Worker:
    worker = Worker(lab, version, workload, FLAT.env)
    worker.time(WARM_UP_REQUESTS)
    return worker


def run(lab: Lab, versions: list[str]) -> None:
    heading("Time of Django requests in flat mode, relative to mixed mode.", "Python", "flat")
    for version in versions:
        ratios = compare(lab, version, "django", {"flat": warm}, with_env(MAP.env))["flat"]
        row(version, str(ratios))
