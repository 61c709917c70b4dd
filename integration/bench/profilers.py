"""Workers that are being profiled at 999 Hz: by perftramp, by py-spy, or by Python's own tools."""

import re
import signal
import time
from typing import Sequence

from support.command import perftramp
from support.install import provisioned, python_without_wheel
from support.lab import JITDUMP, Lab

from .packages import py_spy
from .timing import Worker

RATE = 999
SAMPLER_START_SECONDS = 0.6


class PerftrampWorker(Worker):
    """Runs under `perftramp record`, which writes folded stacks when the worker ends."""

    def __init__(self, lab: Lab, version: str, workload: str, flags: Sequence[object] = ()) -> None:
        self.stacks = lab.folder / "out.folded"
        wrapper = [perftramp(version), "record", "-F", RATE, "-o", self.stacks, *flags, "--"]
        super().__init__(lab, version, workload, {}, wrapper)

    def check(self, warnings: list[str]) -> None:
        step = r"\.<locals>\.(step|<lambda>) \([^;]*workloads\.py"
        assert re.search(step, self.stacks.read_text()), warnings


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
        self.sampler += [
            *flags,
            "--sampling-rate",
            rate,
            "--collapsed",
            "-o",
            self.output,
            self.pid,
        ]

    def time(self, steps: int) -> float:
        sampler = self.lab.start(*self.sampler)
        # It prints nothing as it starts.
        time.sleep(SAMPLER_START_SECONDS)
        seconds = super().time(steps)
        sampler.send_signal(signal.SIGINT)
        sampler.finish()
        return seconds

    def check(self, warnings: list[str]) -> None:
        assert "timed.py" in self.output.read_text()
