"""The time that it takes to enter and to leave a `perftramp.profile()` block."""

import statistics

from support.install import python_with_wheel
from support.lab import Lab
from support.machine import PROGRAMS
from support.matrix import NEWEST
from support.sources import wrapper_for

from .profilers import SOURCES
from .table import heading, row

DEFAULT_VERSIONS = [NEWEST]
BLOCKS = 15


def milliseconds(times: list[float]) -> str:
    return f"{1000 * statistics.median(times):.0f} ms"


def run(lab: Lab, versions: list[str]) -> None:
    heading(
        "Median time around a block of 0.2 s that writes a page, with Django imported.",
        *["Python", "Recorder", "entering", "leaving", "both", "both, the first time"],
    )
    for version in versions:
        command = [python_with_wheel(version, "django"), PROGRAMS / "blocks.py", "timed", BLOCKS]
        for source, name in SOURCES.items():
            times = lab.run(*wrapper_for(source), *command).result
            entering, leaving = (list(column) for column in zip(*times))
            both = [sum(pair) for pair in times]
            row(version, name, *map(milliseconds, [entering, leaving, both, both[:1]]))
