"""How many stacks from plain `--call-graph dwarf` reach the script's own frame."""

from pathlib import Path

from .attach import switch
from .lab import MAP
from .machine import PROGRAMS
from .perf import Perf, Sample

SCRIPT = PROGRAMS / "reach.py"
#: perf starts the program; or it is given the id of one that has the variable, or of one that
#: `perftramp attach` has enabled names in.
WAYS = ["launched", "later", "attached"]


def record_script(
    perf: Perf, python: Path, workload: str, seconds: float, way: str
) -> list[Sample]:
    """Return all the samples that were taken while the script ran, with perf's default options."""
    if way == "launched":
        assert perf.record(MAP, python, SCRIPT, workload, seconds, build_ids=True).warnings == []
        return perf.busy_samples()

    env = MAP.env if way == "later" else {}
    server = perf.lab.start(python, SCRIPT, workload, seconds, "server", env=env)
    server.read_line()
    if way == "attached":
        switch(perf.lab, "attach", server)
    with perf.attached(MAP, server.pid):
        server.write_line()
        server.read_line()
    assert server.finish().warnings == []
    return perf.busy_samples()


def reaches_root(sample: Sample) -> bool:
    return sample.python[:1] == [f"py::<module>:{SCRIPT}"]


def share_that_reaches_root(samples: list[Sample]) -> float:
    return sum(map(reaches_root, samples)) / len(samples)
