"""The CPU time and the memory that a profiler itself uses while it records Django."""

import signal
import time

from support.lab import Lab, Process
from support.machine import PROGRAMS, provisioned
from support.matrix import HAS_SAMPLER, NEWEST

from .packages import needed_by, py_spy
from .profilers import LOW_RATE, PY_SPY, RATE, SAMPLER, SOURCES, recorder, wait_for_sampling
from .table import heading, row
from .usage import cpu_seconds, megabytes

DEFAULT_VERSIONS = [NEWEST, "3.9"]
SECONDS = 4


def start_django(lab: Lab, version: str, wrapper: list[object]) -> Process:
    program = [provisioned(f"python/{version}"), PROGRAMS / "django_loop.py", SECONDS]
    return lab.start(*wrapper, *program, env={"PYTHONPATH": needed_by("django", version)[0]})


def while_serving(django: Process, profiler: Process) -> list[str]:
    before = cpu_seconds(profiler)
    start = time.perf_counter()
    django.write_line()
    assert django.read_line() == "done"
    share = (cpu_seconds(profiler) - before) / (time.perf_counter() - start)

    peak = megabytes(profiler, "VmHWM")
    return [f"{share:.1%}", f"{peak:.0f} MB"]


def with_perftramp(lab: Lab, version: str, source: str, rate: int) -> list[str]:
    record = start_django(lab, version, [*recorder(lab, source), "record", "-F", rate, "--"])
    record.read_line()
    cells = while_serving(record, record)
    record.write_line("end")
    said = record.finish().err
    assert "lost" not in said, said
    return cells


def with_other(lab: Lab, version: str) -> list[str]:
    django = start_django(lab, version, [])
    pid = django.read_line()
    if version in HAS_SAMPLER:
        name = SAMPLER
        command = [provisioned(f"python/{version}"), "-m", "profiling.sampling", "attach"]
        command += ["--sampling-rate", LOW_RATE, "--collapsed", "-o", "other.folded", pid]
    else:
        name = PY_SPY
        command = [py_spy(), "record", "--nonblocking", "--rate", LOW_RATE, "--pid", pid]
    profiler = lab.start(*command)
    wait_for_sampling(profiler)

    cells = while_serving(django, profiler)
    profiler.send_signal(signal.SIGINT)
    profiler.finish()
    django.write_line("end")
    django.finish()
    return [name, *cells]


def run(lab: Lab, versions: list[str]) -> None:
    heading(
        f"One run each, of {SECONDS} s of requests.",
        *["Python", "Rate", "Profiler", "share of a core", "peak memory"],
    )
    for version in versions:
        for rate in RATE, LOW_RATE:
            for source, name in SOURCES.items():
                row(version, f"{rate} Hz", name, *with_perftramp(lab, version, source, rate))
        row(version, f"{LOW_RATE} Hz", *with_other(lab, version))
