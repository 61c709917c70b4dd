"""How far a profile's shares of three kinds of work are from those of the program alone."""

import json
from dataclasses import dataclass

from support.formats import read_folded, weight_under
from support.lab import Lab
from support.machine import PROGRAMS, provisioned
from support.matrix import HAS_SAMPLER, VERSIONS

from .packages import py_spy, pyinstrument
from .profilers import PY_SPY, RATE, SAMPLER, SOURCES, recorder
from .table import heading, row

DEFAULT_VERSIONS = ["2.7", *VERSIONS]
PROGRAM = PROGRAMS / "three_kinds.py"
KINDS = ["plain_loop", "many_calls", "many_awaits"]
SECONDS = 1.3
TRIAL_TURNS = 5
PYINSTRUMENT_VERSIONS = ["3.9", "3.13", "3.15"]


@dataclass
class Printed:
    """What the program has measured with its own clock."""

    shares: list[float]
    seconds: float

    @staticmethod
    def of(output: str) -> "Printed":
        # A profiler may print lines of its own.
        (line,) = [line for line in output.splitlines() if line[:1].isdigit()]
        *shares, seconds = map(float, line.split())
        return Printed(shares, seconds)


def largest_difference(shares: list[float], others: list[float]) -> float:
    return max(abs(share - other) for share, other in zip(shares, others))


def errors(lab: Lab, command: list[object], alone: Printed) -> str:
    """Run a profiler's `command`, which writes out.folded."""
    output = lab.folder / "out.folded"
    output.unlink(missing_ok=True)
    # py-spy's status does not say whether it has worked.
    done = lab.run(*command, status=None)
    stacks = read_folded(output) if output.exists() else {}
    # `profiling.sampling` has labels of the form FILE:FUNCTION:LINE.
    if "profiling.sampling" in command:
        stacks = by_function_name(stacks)

    weights = [weight_under(stacks, kind) for kind in KINDS]
    return errors_of_weights(weights, Printed.of(done.out), alone)


def errors_of_weights(weights: list[float], profiled: Printed, alone: Printed) -> str:
    if sum(weights) == 0:
        return "no profile"
    shares = [100 * weight / sum(weights) for weight in weights]
    from_own_run = largest_difference(shares, profiled.shares)
    return f"{largest_difference(shares, alone.shares):.1f} ({from_own_run:.1f})"


def errors_of_pyinstrument(lab: Lab, version: str, script: list[object], alone: Printed) -> str:
    """It runs inside the program, so this also gives the factor by which that is slowed."""
    command = [
        provisioned(f"python/{version}"),
        "-m",
        "pyinstrument",
        "-r",
        "json",
        "-o",
        "out.json",
    ]
    done = lab.run(*command, *script, env={"PYTHONPATH": pyinstrument(version)})
    root = json.loads((lab.folder / "out.json").read_text())["root_frame"]
    profiled = Printed.of(done.out)
    found = errors_of_weights([seconds_in(root, kind) for kind in KINDS], profiled, alone)
    return f"{found}, in {profiled.seconds / alone.seconds:.1f} times the time"


def seconds_in(frame: dict, function: str) -> float:
    if frame["function"] == function:
        return frame["time"]
    return sum(seconds_in(child, function) for child in frame["children"])


def by_function_name(stacks: dict) -> dict:
    renamed: dict = {}
    for stack, weight in stacks.items():
        names = tuple(label.split(":")[1] for label in stack if ":" in label)
        renamed[names] = renamed.get(names, 0) + weight
    return renamed


def measure(lab: Lab, version: str) -> list[str]:
    python = provisioned(f"python/{version}")
    trial = Printed.of(lab.run(python, PROGRAM, TRIAL_TURNS).out)
    script = [PROGRAM, max(1, round(TRIAL_TURNS * SECONDS / trial.seconds))]
    alone = Printed.of(lab.run(python, *script).out)

    cells = [" / ".join(f"{share:.0f}%" for share in alone.shares)]
    for source in SOURCES:
        record = [*recorder(lab, source), "record", "-o", "out.folded", "--", python, *script]
        cells.append(errors(lab, record, alone))

    spy = [py_spy(), "record", "--nonblocking", "--rate", RATE, "--format", "raw"]
    cells.append(errors(lab, [*spy, "-o", "out.folded", "--", python, *script], alone))
    sampler = [python, "-m", "profiling.sampling", "run", "--sampling-rate", RATE, "--collapsed"]
    sampler += ["-o", "out.folded", *script]
    cells.append(errors(lab, sampler, alone) if version in HAS_SAMPLER else "")
    has_pyinstrument = version in PYINSTRUMENT_VERSIONS
    cells.append(errors_of_pyinstrument(lab, version, script, alone) if has_pyinstrument else "")
    return cells


def run(lab: Lab, versions: list[str]) -> None:
    heading(
        "The largest error of the three shares, in points, against the program alone. In brackets: "
        "against the program's own clock in the profiled run.",
        *["Python", "alone: loop / calls / awaits", *SOURCES.values(), PY_SPY, SAMPLER],
        "pyinstrument",
    )
    for version in versions:
        row(version, *measure(lab, version))
