"""From the end of a Django run to a flame graph: time and data, beside 3.13's own support."""

import statistics
import time
from dataclasses import dataclass
from pathlib import Path

from support.lab import Lab

from .profilers import OwnJitdump, Recorded
from .table import heading, judged, row
from .timing import Ratios, Worker

DEFAULT_VERSIONS = ["3.9"]
ROUNDS = 5
REQUESTS = 150
LEAST_FASTER, LEAST_SMALLER = 3, 20


@dataclass
class Result:
    seconds: float
    #: The recording, and the files of names that it needs.
    size: int


def _run_to_end(worker: Worker) -> float:
    """Returns when the last request ended."""
    worker.time(REQUESTS)
    ended = time.perf_counter()
    worker.close()
    return ended


def _size(*paths: Path) -> int:
    return sum(path.stat().st_size for path in paths)


def ours(lab: Lab, version: str) -> Result:
    data = lab.folder / "ours.data"
    worker = Recorded(lab, version, "django", ["--keep-data", data])
    ended = _run_to_end(worker)
    seconds = time.perf_counter() - ended
    return Result(seconds, _size(data, *lab.files.glob(f"perftramp-{worker.pid}-*")))


def theirs(lab: Lab) -> Result:
    """Up to the text of the stacks: folding and drawing them would come on top."""
    worker, injected = OwnJitdump(lab, "3.13", "django"), lab.folder / "injected.data"
    ended = _run_to_end(worker)
    lab.run(worker.perf, "inject", "--jit", "-i", worker.data, "-o", injected, timeout=600)
    script = [worker.perf, "script", "-i", injected, "--no-inline", "--max-stack", 1000]
    assert "py::main" in lab.run(*script, timeout=600).out
    seconds = time.perf_counter() - ended
    return Result(seconds, _size(worker.data, Path(f"/tmp/jit-{worker.pid}.dump")))


def _data(results: list[Result]) -> str:
    return f"{statistics.median(it.size for it in results) / 1e6:.1f} MB"


def run(lab: Lab, versions: list[str]) -> None:
    found = {version: [] for version in versions}
    peer = []
    for _ in range(ROUNDS):
        peer.append(theirs(lab))
        for version, results in found.items():
            results.append(ours(lab, version))
    heading(
        f"After Django's set-up and {REQUESTS} requests.",
        *["Route", "data", "times less data", "times faster"],
    )
    row("3.13, `perf inject` and `perf script`", _data(peer), "1", "1")
    for version, results in found.items():
        smaller = Ratios([other.size / it.size for other, it in zip(peer, results)])
        faster = Ratios([other.seconds / it.seconds for other, it in zip(peer, results)])
        row(
            f"{version}, `perftramp record`",
            _data(results),
            judged(str(smaller), smaller.median >= LEAST_SMALLER),
            judged(str(faster), faster.median >= LEAST_FASTER),
        )
