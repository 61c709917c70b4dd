"""Instructions added to a warm Django request."""

from support.callgrind import baselines, one_step
from support.lab import Lab
from support.matrix import BUILTIN_SUPPORT, VERSIONS

from .packages import needed_by
from .table import heading, increase, row

DEFAULT_VERSIONS = VERSIONS + BUILTIN_SUPPORT
TARGETS = {"mixed": 0.01, "deep": 0.03}


def run(lab: Lab, versions: list[str]) -> None:
    heading(
        "Instructions added to a Django request. In brackets: compared with a pass-through hook.",
        *["Python", "a request", "pass-through hook", *TARGETS],
    )
    for version in versions:
        targets = {"mixed": None} if version in BUILTIN_SUPPORT else TARGETS
        states = [*baselines(version), *targets]
        counts = one_step(lab, version, "django", states, *needed_by("django", version), warm_up=3)
        cost = {state: it.instructions for state, it in counts.items()}
        off, hook = cost["off"], cost.get("hook")
        cells = {mode: increase(cost[mode], off, hook, most) for mode, most in targets.items()}
        row(version, f"{off / 1e6:.1f} M", hook and increase(hook, off), *map(cells.get, TARGETS))
