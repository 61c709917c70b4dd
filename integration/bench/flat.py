"""What flat mode costs, how much it names, and whether its shares are true."""

from functools import partial

from support.callgrind import search_path
from support.install import python_with_wheel
from support.lab import FLAT, MIXED, PLAIN, Lab, Setup
from support.machine import PROGRAMS
from support.perf import BUSY_THREAD, Perf

from .packages import needed_by
from .table import heading, row
from .timing import Ratios, Worker, compare, with_env
from .usage import cpu_seconds_of_children

DEFAULT_VERSIONS = ["3.9", "3.11", "3.13", "3.14", "3.15"]
#: Code without a loop gets its evaluator copy at its 50th call.
WARM_UP_REQUESTS = 60
SAMPLED_REQUESTS = 200
WHOLE_RUNS = 5
#: Plain `perf record`, with only the variable.
AUTOMATIC = Setup("automatic", record=())
TRUE_SHARE = 0.4


def named_share(perf: Perf) -> float:
    """Return the share with a Python name, of the samples in the evaluator or a copy of it."""
    symbols = perf.read("script", "-F", "ip,sym")
    named = symbols.count(" py::")
    unnamed = symbols.count(" _PyEval_EvalFrameDefault") + symbols.count(" _TAIL_CALL_")
    return named / (named + unnamed)


class FlatWorker(Worker):
    def __init__(self, lab: Lab, version: str, workload: str, shares: list[float]) -> None:
        super().__init__(lab, version, workload, FLAT.env)
        self.time(WARM_UP_REQUESTS)
        perf = Perf(lab)
        with perf.attached(PLAIN, self.pid):
            self.time(SAMPLED_REQUESTS)
        shares.append(named_share(perf))


def warm_django(lab: Lab, version: str) -> list[str]:
    shares: list[float] = []
    workers = {"mixed": with_env(MIXED.env), "flat": partial(FlatWorker, shares=shares)}
    ratios = compare(lab, version, "django", workers, with_env({}))
    return [str(ratios["mixed"]), str(ratios["flat"]), f"{min(shares):.1%}"]


def whole_run(lab: Lab, version: str, workload: str) -> list[str]:
    """Start Python, import the workload's package, and do one step."""
    code = f"import workloads; workloads.make({workload!r})()"
    command = [python_with_wheel(version), "-c", code]
    path = {**search_path(version, *needed_by(workload, version)), "PYTHONHASHSEED": "0"}

    def cpu_seconds(env: dict) -> float:
        before = cpu_seconds_of_children()
        assert lab.run(*command, env={**path, **env}).warnings == []
        return cpu_seconds_of_children() - before

    # The first run compiles the package.
    cpu_seconds({})
    ratios, before = Ratios(), cpu_seconds({})
    for _ in range(WHOLE_RUNS):
        flat, after = cpu_seconds(FLAT.env), cpu_seconds({})
        ratios.add(flat, before, after)
        before = after
    perf = Perf(lab)
    perf.record(AUTOMATIC, *command, env=path)
    return [str(ratios), f"{named_share(perf):.0%}"]


def small_functions(lab: Lab, version: str) -> list[str]:
    """Return the functions' share of the CPU time with no profiler, and of perf's samples."""
    command = [python_with_wheel(version), PROGRAMS / "small_functions.py"]
    # A trial shows how much zlib must compress for the functions to have `TRUE_SHARE` of the time.
    trial_bytes = 50_000
    trial = lab.run(*command, 0.5, trial_bytes).result
    size = round(trial_bytes * (1 / TRUE_SHARE - 1) / (1 / trial - 1))
    true_share = lab.run(*command, 2, size).result

    perf = Perf(lab)
    perf.record(AUTOMATIC, *command, 2, size)
    lines = perf.read("script", "--comms", BUSY_THREAD, "-F", "ip,dso").splitlines()
    outside_zlib = sum("/libz" not in line for line in lines)
    return [f"{true_share:.0%}", f"{outside_zlib / len(lines):.0%}"]


def run(lab: Lab, versions: list[str]) -> None:
    heading("Warm Django.", "Python", "mixed mode", "flat mode", "named")
    for version in versions:
        row(version, *warm_django(lab, version))
    heading("Whole runs.", "Python", "sympy", "named", "black", "named")
    for version in versions:
        row(version, *whole_run(lab, version, "sympy"), *whole_run(lab, version, "black"))
    heading("The share of 500 small functions.", "Python", "with no profiler", "in perf")
    for version in versions:
        row(version, *small_functions(lab, version))
