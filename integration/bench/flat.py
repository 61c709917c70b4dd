"""Wall time of the warm Django loop in flat mode, and how much of it has names."""

from functools import partial

from support.lab import FLAT, PLAIN, Lab
from support.perf import Perf

from .table import heading, row
from .timing import Worker, compare, with_env

DEFAULT_VERSIONS = ["3.9"]
BUDGETS = {"8 MB": {"PERFTRAMP_FLAT_MB": "8"}, "16 MB": {"PERFTRAMP_FLAT_MB": "16"}, "default": {}}
#: Code without a loop gets its evaluator copy at its 1000th call.
WARM_UP_REQUESTS = 1000
SAMPLED_REQUESTS = 100


class FlatWorker(Worker):
    def __init__(self, lab: Lab, version: str, workload: str, budget: dict, shares: list) -> None:
        super().__init__(lab, version, workload, {**FLAT.env, **budget})
        self.time(WARM_UP_REQUESTS)
        perf = Perf(lab)
        with perf.attached(PLAIN, self.pid):
            self.time(SAMPLED_REQUESTS)
        symbols = perf.read("script", "-F", "ip,sym")
        named, unnamed = symbols.count(" py::"), symbols.count(" _PyEval_EvalFrameDefault")
        shares.append(named / (named + unnamed))

    def check(self, warnings: list[str]) -> None:
        super().check([it for it in warnings if "raise PERFTRAMP_FLAT_MB" not in it])


def run(lab: Lab, versions: list[str]) -> None:
    heading("Time relative to disabled, and evaluator samples with a name.", "Python", *BUDGETS)
    for version in versions:
        shares: dict[str, list] = {name: [] for name in BUDGETS}
        workers = {it: partial(FlatWorker, budget=BUDGETS[it], shares=shares[it]) for it in BUDGETS}
        ratios = compare(lab, version, "django", workers, with_env({}))
        row(version, *(f"{ratios[it]}, {sum(shares[it]) / len(shares[it]):.0%}" for it in BUDGETS))
