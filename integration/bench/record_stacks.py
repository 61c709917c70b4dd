"""Whether recorded stacks are ones that have occurred, reach the root, and have a running line."""

import json
import re
from typing import Callable, NamedTuple, Optional

from support.lab import Lab
from support.machine import PROGRAMS, provisioned
from support.matrix import NEWEST

from .packages import needed_by
from .profilers import SOURCES, recorder
from .table import heading, row

DEFAULT_VERSIONS = [NEWEST, "3.9"]
SCRIPT = PROGRAMS / "observed.py"
SECONDS = 2
PYTHON_LABEL = re.compile(r"(.*) \((.*):(\d+|\?)\)")


class Frame(NamedTuple):
    #: Without its qualifiers, as in `co_name`.
    name: str
    file: str
    line: Optional[int]


class Sample(NamedTuple):
    #: The Python frames, outermost first.
    frames: list[Frame]
    is_inferred: bool
    weight: int


def python_frame(label: str) -> Optional[Frame]:
    found = PYTHON_LABEL.fullmatch(label)
    if not found:
        return None
    name, file, line = found.groups()
    return Frame(name.rpartition(".")[2], file, None if line == "?" else int(line))


def run_script(lab: Lab, version: str, workload: str, wrapper: list[object], *words: str) -> str:
    path = ":".join(map(str, [PROGRAMS, *needed_by(workload, version)]))
    env = {"PYTHONPATH": path, "PYTHONHASHSEED": "0", "OPENBLAS_NUM_THREADS": "1"}
    python = provisioned(f"python/{version}")
    return lab.run(*wrapper, python, SCRIPT, workload, SECONDS, *words, env=env).out


def record(lab: Lab, version: str, workload: str, source: str) -> list[Sample]:
    """Return all the main thread's samples, from the script's first to its last."""
    output = lab.folder / "out.speedscope.json"
    wrapper = [*recorder(lab, source), "record", "--lines", "--all-frames", "-o", output, "--"]
    run_script(lab, version, workload, wrapper)

    file = json.loads(output.read_text())
    labels = [frame["name"] for frame in file["shared"]["frames"]]
    frames = [python_frame(label) for label in labels]
    thread = file["profiles"][file["activeProfileIndex"]]
    samples = []
    for stack, weight in zip(thread["samples"], thread["weights"]):
        is_inferred = any(labels[index] == "[inferred callers]" for index in stack)
        python = [frames[index] for index in stack if frames[index]]
        samples.append(Sample(python, is_inferred, weight))

    in_script = [index for index, sample in enumerate(samples) if reaches_root(sample)]
    return samples[in_script[0] : in_script[-1] + 1]


def reaches_root(sample: Sample) -> bool:
    return [frame[:2] for frame in sample.frames[:1]] == [("<module>", str(SCRIPT))]


def lacks_running_line(sample: Sample) -> bool:
    return not sample.frames or sample.frames[-1].line is None


def calls_in_repeat(sample: Sample) -> set[tuple]:
    """Return the calls from the script's function `repeat` on, in the form that it prints."""
    calls = set()
    for caller, callee in zip(sample.frames, sample.frames[1:]):
        if calls or caller[:2] == ("repeat", str(SCRIPT)):
            calls.add((caller.file, caller.name, caller.line, callee.file, callee.name))
    return calls


def share(samples: list[Sample], condition: Callable[[Sample], bool]) -> str:
    weight = sum(sample.weight for sample in samples if condition(sample))
    return f"{weight / sum(sample.weight for sample in samples):.2%}"


def measure(lab: Lab, version: str, source: str, seen: set[tuple]) -> list[str]:
    django = record(lab, version, "django", source)
    requests = [sample for sample in django if calls_in_repeat(sample)]
    return [
        share(requests, lambda sample: not calls_in_repeat(sample) <= seen),
        share(django, reaches_root),
        share(django, lambda sample: sample.is_inferred),
        share(record(lab, version, "pandas", source), lacks_running_line),
        share(record(lab, version, "pytest", source), lacks_running_line),
    ]


def run(lab: Lab, versions: list[str]) -> None:
    heading(
        "Shares of the samples.",
        *["Python", "Profiler", "Django: never seen", "Django: reach the root", "Django: inferred"],
        *["pandas: no running line", "pytest: no running line"],
    )
    for version in versions:
        seen = set(map(tuple, json.loads(run_script(lab, version, "django", [], "trace"))))
        for source, name in SOURCES.items():
            row(version, name, *measure(lab, version, source, seen))
