"""Instructions added to `python -c pass`."""

from support.callgrind import start_up
from support.install import python_with_wheel, python_without_wheel
from support.lab import MAP, Lab
from support.matrix import VERSIONS

from .table import heading, increase, row

DEFAULT_VERSIONS = VERSIONS


def run(lab: Lab, versions: list[str]) -> None:
    heading(
        "Instructions added to `python -c pass` in a new virtual environment.",
        *["Python", "not installed", "installed", "enabled"],
    )
    for version in versions:
        bare = start_up(lab, python_without_wheel(version), {})
        off, on = (start_up(lab, python_with_wheel(version), env) for env in ({}, MAP.env))
        row(version, f"{bare / 1e6:.1f} M", increase(off, bare), increase(on, bare))
