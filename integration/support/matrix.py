"""Reads the test matrix, integration/matrix.txt. docs/testing.md explains its columns."""

from pathlib import Path
from typing import NamedTuple

import pytest


class Row(NamedTuple):
    is_long: bool
    tags: list[str]
    default_modes: list[str]


def _read_rows() -> dict[tuple[str, str], Row]:
    rows = {}
    for line in (Path(__file__).parents[1] / "matrix.txt").read_text().splitlines():
        if line.strip() and not line.startswith("#"):
            kind, name, suite, tags, modes, *_ = line.split()
            assert suite in ("default", "long"), f"matrix.txt has an unknown suite in: {line}"
            rows[kind, name] = Row(suite == "long", tags.split(","), modes.split(","))
    return rows


#: The rows by their kind and name, in the order of the table.
ROWS = _read_rows()


def tagged(kind: str, tag: str) -> list[str]:
    """Return the names of the rows of that kind that have the tag."""
    return [name for (it, name), row in ROWS.items() if it == kind and tag in row.tags]


#: One interpreter for each version of Python 3 that perftramp's hook supports.
VERSIONS = tagged("python", "release")
#: How messages name those versions.
SUPPORTED_RANGE = f"{VERSIONS[0]}-{VERSIONS[-1]}"
#: `VERSIONS`, and the builds that distributions package.
INTERPRETERS = VERSIONS + tagged("python", "packaged")
#: The interpreters that have perf support of their own, and those of them that can write a jitdump.
BUILTIN_SUPPORT = tagged("python", "builtin")
BUILTIN_JITDUMP = tagged("python", "jitdump")
#: The builds of Python 2.7. They cannot run the other tests' programs, and have tests of their own.
PYTHON_2 = tagged("python", "python-2")
FREE_THREADED = tagged("python", "free-threaded")
HAS_SAMPLER = tagged("python", "sampler")
HAS_JIT = tagged("python", "jit")
#: The interpreters that run a Python call without a C call, unless a hook is installed.
INLINES_CALLS = tagged("python", "inlines-calls") + BUILTIN_SUPPORT
PERF_BUILDS = tagged("perf", "general")
MODES = tagged("mode", "general")


def by_default(*defaults, among=VERSIONS):
    """Return `among` as parameters of a slow test, of which the default suite runs `defaults`."""
    return [it if it in defaults else pytest.param(it, marks=pytest.mark.long) for it in among]
