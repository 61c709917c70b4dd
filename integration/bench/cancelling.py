"""Wall time of cancelling asyncio tasks that wait many `await`s deep."""

from support.install import python_with_wheel
from support.lab import Lab
from support.machine import PROGRAMS

from .table import heading, row
from .timing import Ratios

DEFAULT_VERSIONS = ["3.6", "3.9", "3.11", "3.14"]
#: The number of tasks, and the depth of each.
SHAPES = [(1000, 2), (1000, 20), (1, 100), (1, 400)]


def ratios(lab: Lab, version: str, tasks: int, depth: int) -> Ratios:
    done = lab.run(python_with_wheel(version), PROGRAMS / "cancelling.py", depth, tasks)
    assert done.warnings == []
    return Ratios(done.result)


def run(lab: Lab, versions: list[str]) -> None:
    columns = [f"{tasks:,} of depth {depth}" for tasks, depth in SHAPES]
    heading("Time to cancel tasks in deep mode, relative to disabled.", "Python", *columns)
    for version in versions:
        row(version, *(str(ratios(lab, version, tasks, depth)) for tasks, depth in SHAPES))
