"""Counts instructions and system calls with callgrind. Unlike times, counts are repeatable."""

import re
import shutil
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Sequence

from .compiler import compiled
from .install import python_with_wheel
from .lab import Finished, Lab
from .machine import PROGRAMS, need
from .matrix import BUILTIN_SUPPORT, INLINES_CALLS

#: The number of calls in one step of the workloads "calls" and "depth".
CALLS = 10000
#: The most instructions that each mode may add to a call, compared with the last of `baselines`.
MAX_ADDED = {"mixed": 25, "deep": 80, "lines": 80}
#: The most that mixed mode may add to a call on 3.11, as a share of what 3.12's own support adds.
MAX_SHARE = 0.6

#: The caches of a recent server's core. The last level that callgrind simulates is its level 2.
SIMULATION = ["--cache-sim=yes", "--I1=32768,8,64", "--D1=32768,8,64", "--LL=1048576,16,64"]
SIMULATION += ["--branch-sim=yes"]


@dataclass(frozen=True)
class Counts:
    #: By callgrind's name for each event.
    events: Counter

    @property
    def instructions(self) -> int:
        return self.events["Ir"]

    @property
    def system_calls(self) -> int:
        return self.events["sysCount"]


def _run(lab: Lab, env: dict, *command: object) -> tuple[Finished, dict[str, Counts]]:
    """Run `command` under callgrind. Return its counts, keyed by the trigger of each dump."""
    need(shutil.which("valgrind"), "valgrind")
    with tempfile.TemporaryDirectory(dir=lab.folder) as folder:
        tool = ["valgrind", "--tool=callgrind", "--collect-systime=yes", "--dump-line=no"]
        tool.append(f"--callgrind-out-file={folder}/%p")
        # Simulating the caches is several times slower than counting.
        timeout = 1800 if SIMULATION[0] in command else 600
        done = lab.run(*tool, *command, env={**env, "PYTHONHASHSEED": "0"}, timeout=timeout)
        counts = {}
        for path in Path(folder).iterdir():
            lab.pids.add(int(path.stem))
            # Read "summary", because "totals" still includes the PLT jumps from before a reset.
            pattern = r"^desc: Trigger: (?:Client Request: )?(.+?)$.*?^events: (.*?)$"
            pattern += r".*?^summary: (.*?)$"
            if found := re.search(pattern, path.read_text(errors="replace"), re.M | re.S):
                events = zip(found[2].split(), map(int, found[3].split()))
                counts[found[1]] = Counts(Counter(dict(events)))
    assert done.warnings == []
    return done, counts


def whole_process(lab: Lab, env: dict, *command: object) -> tuple[Finished, Counts]:
    done, counts = _run(lab, env, *command)
    return done, counts["Program termination"]


def search_path(version: str, *folders: Path) -> dict[str, str]:
    """Return a PYTHONPATH that has the test programs, their `meter` module and `folders`."""
    meter = compiled(PROGRAMS / "meter.c", version, "-fno-plt").parent
    return {"PYTHONPATH": ":".join(map(str, [PROGRAMS, meter, *folders]))}


def one_step(
    lab: Lab,
    version: str,
    workload: str,
    states: list[str],
    *folders: Path,
    warm_up: int = 1,
    options: Sequence[str] = (),
) -> dict[str, Counts]:
    """Return the counts of one step of `workload` in each of `states` (see programs/metered.py)."""
    command = [python_with_wheel(version), PROGRAMS / "metered.py", workload, warm_up, *states]
    _, counts = _run(lab, search_path(version, *folders), "--instr-atstart=no", *options, *command)
    return {state: counts[state] for state in states}


def baselines(version: str) -> list[str]:
    """Return the states that costs are compared with. Limits are relative to the last one.

    Where the interpreter inlines calls, any hook prevents that, so a pass-through hook is the fair
    baseline. Elsewhere such a hook costs only one jump.
    """
    return ["off", "hook"] if version in INLINES_CALLS else ["off"]


def builtin_state(version: str) -> list[str]:
    """Return the state for the interpreter's own perf support, if it has any."""
    return ["builtin"] if version in BUILTIN_SUPPORT else []


def per_call(
    lab: Lab, version: str, states: list[str], workload: str = "calls"
) -> dict[str, float]:
    """Return the instructions per call in each state, including the loop that makes the calls."""
    counts = one_step(lab, version, workload, states)
    return {state: count.instructions / CALLS for state, count in counts.items()}


def start_up(lab: Lab, python: Path, env: dict, arguments: Sequence[str] = ("-c", "pass")) -> int:
    """Return the number of instructions of a run that does nothing."""
    env = {**env, "PYTHONPATH": None}
    # The first start may have bytecode to write.
    lab.run(python, *arguments, env=env)
    return whole_process(lab, env, python, *arguments)[1].instructions
