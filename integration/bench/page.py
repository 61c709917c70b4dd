"""The size of the HTML page for Django, and the time that Chromium takes to open it and to zoom."""

import re

from support.browser import use_page
from support.command import perftramp
from support.install import python_with_wheel
from support.lab import Lab
from support.machine import PROGRAMS

from .packages import needed_by
from .table import heading, row

DEFAULT_VERSIONS = ["3.11"]
#: Samples per second, and seconds.
RUNS = [(999, 60), (20_000, 52)]


def measure(lab: Lab, version: str, rate: int, seconds: int) -> list[str]:
    program = [python_with_wheel(version), PROGRAMS / "django_loop.py", seconds]
    record = [perftramp(version), "record", "-F", rate, "-o", "out.html", "--", *program]
    env = {"PYTHONPATH": needed_by("django", version)[0]}
    samples = int(re.search(r"(\d+) samples, ", lab.run(*record, env=env, timeout=600).err)[1])
    steps = [["uncheck", "[name=mine]"], ["timeZoom"], ["goBack"], ["timeZoom"]]
    opened, *others = use_page(lab, "out.html", *steps)
    zoom = max(seen.get("milliseconds", 0) for seen in others)
    size = (lab.folder / "out.html").stat().st_size
    return [
        f"{samples:,}",
        f"{size / 1e6:.1f} MB",
        f"{opened['milliseconds']:.0f} ms",
        f"{zoom:.0f} ms",
    ]


def run(lab: Lab, versions: list[str]) -> None:
    heading("One run each.", "Python", "Rate", "samples", "size", "to open", "to zoom")
    for version in versions:
        for rate, seconds in RUNS:
            row(version, f"{rate:,} Hz for {seconds} s", *measure(lab, version, rate, seconds))
