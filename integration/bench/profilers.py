"""Workers that are being profiled: by perftramp, by perf, by py-spy, or by Python's own tools."""

import os
import re
import signal
from functools import cache
from typing import Optional, Sequence

from support import sources
from support.attach import status
from support.command import DEFAULT_RATE, perftramp
from support.install import python_without_wheel
from support.lab import JITDUMP, Lab, Process, wait_until
from support.machine import provisioned

from .packages import py_spy
from .timing import Worker

RATE = DEFAULT_RATE
LOW_RATE = 99
#: A profiler that has slept this often has begun to sample.
SLEEPS_WHEN_SAMPLING = 50

#: The tables' names for the profilers. Only root can use both sources of Python frames.
SOURCES = {"ebpf": "`record`, eBPF"} if os.geteuid() == 0 else {}
SOURCES["preempting"] = "`record`, no privileges"
PY_SPY = "py-spy `--nonblocking`"
SAMPLER = "`profiling.sampling`"


@cache
def recorder(lab: Lab, source: str) -> list[object]:
    """Return the start of a command line, once a trial has shown that it uses `source`."""
    sources.record(lab, source, [provisioned("python/debian"), "-c", "sum(range(5_000_000))"])
    return [*sources.wrapper_for(source), perftramp()]


def wait_for_sampling(profiler: Process) -> None:
    """`profiling.sampling` prints nothing as it starts, but it sleeps between its samples."""

    def is_sampling() -> bool:
        return int(status(profiler, "voluntary_ctxt_switches")) >= SLEEPS_WHEN_SAMPLING

    wait_until(is_sampling, "the profiler to start")


class PerftrampWorker(Worker):
    """Runs under `perftramp record`, which writes folded stacks when the worker ends."""

    def __init__(
        self,
        lab: Lab,
        version: str,
        workload: str,
        flags: Sequence[object] = (),
        rate: int = RATE,
        source: Optional[str] = None,
    ) -> None:
        self.stacks = lab.folder / f"{source or 'out'}.folded"
        program = recorder(lab, source) if source else [perftramp(version)]
        wrapper = [*program, "record", "-F", rate, "-o", self.stacks, *flags, "--"]
        super().__init__(lab, version, workload, {}, wrapper)

    def check(self, warnings: list[str]) -> None:
        step = r"\.<locals>\.(step|<lambda>) \([^;]*workloads\.py"
        assert re.search(step, self.stacks.read_text()), warnings


class BareEventWorker(Worker):
    """Runs under a perf event that records no stack: the least that the kernel's sampling costs."""

    def __init__(self, lab: Lab, version: str, workload: str, rate: int = RATE) -> None:
        wrapper = [provisioned("perf/system"), "record", "-e", "cpu-clock", "-F", rate]
        wrapper += ["--no-buildid", "--no-bpf-event", "-o", lab.folder / "bare.data", "--"]
        super().__init__(lab, version, workload, {}, wrapper)


class BuiltinJitdumpWorker(Worker):
    """Runs under `perf record`, with the options that CPython 3.13 needs without frame pointers."""

    def __init__(self, lab: Lab, version: str, workload: str) -> None:
        self.perf, self.data = provisioned("perf/system"), lab.folder / "jitdump.data"
        wrapper = [self.perf, "record", "-e", "cpu-clock", "-F", RATE, "-k", "1", "-o", self.data]
        wrapper += ["--call-graph", "dwarf,65528"]
        # Skip the same work, and use the same buffer size, as `perftramp record` does.
        wrapper += ["--no-buildid", "--no-bpf-event", "--mmap-pages=8M", "--"]
        self.data.unlink(missing_ok=True)
        super().__init__(lab, version, workload, {**JITDUMP.env, "PERFTRAMP_BUILTIN": "1"}, wrapper)


class PySpyWorker(Worker):
    """Runs under py-spy. That also samples a waiting process, so it is attached only in rounds."""

    def __init__(
        self, lab: Lab, version: str, workload: str, flags: Sequence[str] = (), rate: int = RATE
    ) -> None:
        super().__init__(lab, version, workload, {})
        self.samples = 0
        self.spy = [py_spy(), "record", "--rate", rate, "--pid", self.pid, *flags]
        self.spy += ["--format", "raw", "--output", lab.folder / "spied"]
        self.spy += ["--subprocesses"] if workload == "multiprocessing" else []

    def time(self, steps: int) -> float:
        spy = self.lab.start(*self.spy)
        assert "Sampling process" in spy.read_line()
        seconds = super().time(steps)
        spy.send_signal(signal.SIGINT)
        self.samples += int(re.search(r"Samples: (\d+)", spy.finish().out)[1])
        return seconds

    def check(self, warnings: list[str]) -> None:
        assert self.samples > 0


class SamplerWorker(Worker):
    """Runs under 3.15's `profiling.sampling`, which is attached only in rounds, as py-spy is."""

    def __init__(
        self, lab: Lab, version: str, workload: str, flags: Sequence[str] = (), rate: int = RATE
    ) -> None:
        super().__init__(lab, version, workload, {})
        self.output = lab.folder / "sampled.txt"
        self.sampler = [python_without_wheel(version), "-m", "profiling.sampling", "attach"]
        self.sampler += [*flags, "--sampling-rate", rate]
        self.sampler += ["--collapsed", "-o", self.output, self.pid]

    def time(self, steps: int) -> float:
        sampler = self.lab.start(*self.sampler)
        wait_for_sampling(sampler)
        seconds = super().time(steps)
        sampler.send_signal(signal.SIGINT)
        sampler.finish()
        return seconds

    def check(self, warnings: list[str]) -> None:
        assert "timed.py" in self.output.read_text()
