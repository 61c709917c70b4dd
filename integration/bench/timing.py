"""Wall times, as ratios between processes that take turns.

All the processes of a comparison are warmed up first. Each then times a short round between two
rounds of the baseline, which gives one ratio. So a change in the machine's speed affects both
sides alike. The processes are replaced several times, because memory layout affects their speed.
"""

import statistics
from dataclasses import dataclass, field
from typing import Callable, Sequence

from support.callgrind import search_path
from support.install import python_with_wheel
from support.lab import Lab
from support.machine import PROGRAMS

from .packages import needed_by

WORKLOADS = ["django", "numpy", "asyncio", "multiprocessing"]
PROCESSES = 3
ROUNDS = 7
ROUND_SECONDS = 0.05


class Worker:
    """A warmed-up process that runs programs/timed.py, optionally under a `wrapper` command."""

    def __init__(
        self, lab: Lab, version: str, workload: str, env: dict, wrapper: Sequence[object] = ()
    ) -> None:
        path = search_path(version, *needed_by(workload, version))
        env = {**path, "PYTHONHASHSEED": "0", "OPENBLAS_NUM_THREADS": "1", **env}
        command = [*wrapper, python_with_wheel(version), PROGRAMS / "timed.py", workload]
        self.lab, self.process = lab, lab.start(*command, env=env)
        self.pid = int(self.process.read_line())
        lab.pids.add(self.pid)

    def time(self, steps: int) -> float:
        self.process.write_line(str(steps))
        return float(self.process.read_line())

    def steps_in(self, seconds: float) -> int:
        return max(1, round(seconds / min(self.time(1) for _ in range(3))))

    def close(self) -> None:
        self.process.write_line("end")
        self.check(self.process.finish(timeout=600).warnings)

    def check(self, warnings: list[str]) -> None:
        """Fail if perftramp reported a problem, because a run without it would look fast."""
        assert warnings == [], warnings


#: Starts a worker, given the lab, the version and the workload.
StartWorker = Callable[[Lab, str, str], Worker]


def with_env(env: dict) -> StartWorker:
    return lambda lab, version, workload: Worker(lab, version, workload, env)


@dataclass
class Ratios:
    values: list[float] = field(default_factory=list)

    def add(self, measured: float, before: float, after: float) -> None:
        """Add the ratio of `measured` to the mean of the baseline's rounds before and after it."""
        self.values.append(2 * measured / (before + after))

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    def __str__(self) -> str:
        """The median, and the quartiles."""
        low, _, high = statistics.quantiles(self.values, method="inclusive")
        return f"{self.median:.2f} ({low:.2f}-{high:.2f})"


def compare(
    lab: Lab, version: str, workload: str, variants: dict[str, StartWorker], baseline: StartWorker
) -> dict[str, Ratios]:
    """Return the time of each kind of worker, relative to that of `baseline`."""
    ratios = {name: Ratios() for name in variants}
    for _ in range(PROCESSES):
        base = baseline(lab, version, workload)
        workers = {name: variant(lab, version, workload) for name, variant in variants.items()}
        steps = base.steps_in(ROUND_SECONDS)
        before = base.time(steps)
        for name in [*workers] * ROUNDS:
            seconds, after = workers[name].time(steps), base.time(steps)
            ratios[name].add(seconds, before, after)
            before = after
        for worker in base, *workers.values():
            worker.close()
    return ratios
