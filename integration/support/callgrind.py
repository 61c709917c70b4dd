"""Counting instructions and system calls, which unlike time is repeatable."""

import re
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from .install import PROGRAMS, compiled, need, python_with_wheel
from .lab import Finished, Lab
from .matrix import INLINES_CALLS

#: In one step of the workloads "calls" and "depth".
CALLS = 10000
#: The targets: instructions added to a call, over the last of `baselines`.
MOST_ADDED = {"mixed": 25, "deep": 80, "lines": 80}
#: On 3.11 in mixed mode, the share of what 3.12's own support adds.
LARGEST_SHARE = 0.6


@dataclass(frozen=True)
class Counts:
    instructions: int
    system_calls: int


def _run(lab: Lab, env: dict, *command: object) -> tuple[Finished, dict[str, Counts]]:
    """Run under callgrind. The counts are by what caused each dump."""
    need(shutil.which("valgrind"), "valgrind")
    with tempfile.TemporaryDirectory(dir=lab.folder) as folder:
        tool = ["valgrind", "--tool=callgrind", "--collect-systime=yes", "--dump-line=no"]
        tool.append(f"--callgrind-out-file={folder}/%p")
        done = lab.run(*tool, *command, env={**env, "PYTHONHASHSEED": "0"}, timeout=600)
        counts = {}
        for path in Path(folder).iterdir():
            lab.pids.add(int(path.stem))
            # Not "totals", which keeps the jumps through the PLT from before a reset.
            pattern = r"^desc: Trigger: (?:Client Request: )?(.+?)$.*?^summary: (\d+) ?(\d*)"
            if found := re.search(pattern, path.read_text(errors="replace"), re.M | re.S):
                counts[found[1]] = Counts(int(found[2]), int(found[3] or 0))
    assert done.warnings == []
    return done, counts


def whole_process(lab: Lab, env: dict, *command: object) -> tuple[Finished, Counts]:
    done, counts = _run(lab, env, *command)
    return done, counts["Program termination"]


def search_path(version: str, *folders: Path) -> dict[str, str]:
    """The environment in which the programs, their `meter` module and `folders` can be imported."""
    meter = compiled(PROGRAMS / "meter.c", version, "-fno-plt").parent
    return {"PYTHONPATH": ":".join(map(str, [PROGRAMS, meter, *folders]))}


def one_step(
    lab: Lab, version: str, workload: str, states: list[str], *folders: Path, warm_up: int = 1
) -> dict[str, Counts]:
    """The counts of one step of `workload`, in each state that programs/metered.py knows."""
    command = [python_with_wheel(version), PROGRAMS / "metered.py", workload, warm_up, *states]
    _, counts = _run(lab, search_path(version, *folders), "--instr-atstart=no", *command)
    return {state: counts[state] for state in states}


def baselines(version: str) -> list[str]:
    """The states to compare with. Targets are set against the last.

    On 3.11 any hook stops calls from being inlined. Before that, a pass-through hook is one jump.
    """
    return ["off", "hook"] if version in INLINES_CALLS else ["off"]


def per_call(
    lab: Lab, version: str, states: list[str], workload: str = "calls"
) -> dict[str, float]:
    """The instructions of one call in each state, with its share of the loop that makes it."""
    counts = one_step(lab, version, workload, states)
    return {state: it.instructions / CALLS for state, it in counts.items()}


def start_up(lab: Lab, python: Path, env: dict) -> int:
    """The instructions of `python -c pass`."""
    env = {**env, "PYTHONPATH": None}
    # The first start may have bytecode to write.
    lab.run(python, "-c", "pass", env=env)
    return whole_process(lab, env, python, "-c", "pass")[1].instructions
