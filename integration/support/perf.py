"""Records with real perf, and reads the stacks back."""

import os
import re
import select
import signal
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from .files import qualnames
from .lab import FLAT, TIMEOUT, wait_until
from .machine import provisioned

#: The thread name that programs/leaf.py takes while it is busy. It identifies the samples to check
#: without relying on perftramp.
BUSY_THREAD = "busy-leaf"
CPU_CLOCK = ("-e", "cpu-clock", "-F", "999")
#: On an Arm processor with SVE, perf asks for one more register, which a software event refuses.
REGISTERS = []
if " sve" in Path("/proc/cpuinfo").read_text():
    REGISTERS = ["--user-regs=" + ",".join([*(f"x{n}" for n in range(30)), "lr", "sp", "pc"])]


@dataclass
class Sample:
    command: str
    pid: int
    tid: int
    #: Symbols, outermost first.
    frames: list

    @property
    def python(self):
        """The full symbols of the Python frames, as `py::QUALNAME:FILENAME`."""
        return [frame for frame in self.frames if frame.startswith("py::")]

    @property
    def chain(self):
        """The Python frames' qualified names."""
        return qualnames(self.frames)


class Perf:
    def __init__(self, lab, build="system"):
        self.lab = lab
        self.program = provisioned(f"perf/{build}")
        self.data = None
        self._count = 0

    def _record(self, setup, event):
        self._count += 1
        self.data = self.lab.folder / f"{self._count}.data"
        # Watching for BPF programs adds a second to each recording.
        command = [self.program, "record", "--no-bpf-event", "-o", self.data, *event, *setup.record]
        if "dwarf" in " ".join(setup.record):
            command += REGISTERS
        return command

    def record(self, setup, *command, env=None, event=CPU_CLOCK, build_ids=False, **options):
        """Record `command` from launch, with Python function names enabled.

        perf fills its cache of files only with `build_ids`. That takes time, but without it
        libunwind loses the callers of each sample in the vDSO.
        """
        env = {**setup.env, **(env or {})}
        record = [*self._record(setup, event), *([] if build_ids else ["-N"])]
        done = self.lab.run(*record, "--", *command, env=env, **options)
        self._inject(setup)
        return done

    @contextmanager
    def launched(self, setup, *command, **options):
        """Record `command` from launch. The block gets its process id, and must make it end."""
        record = self._record(setup, CPU_CLOCK)
        perf = self.lab.start(*record, "-N", "--", *command, env=setup.env, **options)
        children = Path(f"/proc/{perf.pid}/task/{perf.pid}/children")
        yield int(wait_until(children.read_text, "perf's child"))
        assert perf.finish(status=None).warnings == []
        self._inject(setup)

    @contextmanager
    def attached(self, setup, pid, env=None, event=CPU_CLOCK):
        """Record `pid` while the `with` block runs."""
        (command_in, command), (answer, answer_out) = os.pipe(), os.pipe()
        record = self._record(setup, event)
        control = ["-D", "-1", "--control", f"fd:{command_in},{answer_out}"]
        perf = self.lab.start(
            *record, *control, "-p", pid, env=env, pass_fds=[command_in, answer_out]
        )
        try:
            os.write(command, b"enable\n")
            assert select.select([answer], [], [], TIMEOUT)[0], "perf did not start"
            yield
            perf.send_signal(signal.SIGINT)
            done = perf.finish(status=None)
            assert "Captured and wrote" in done.err, done.err
        finally:
            for descriptor in command_in, command, answer, answer_out:
                os.close(descriptor)
        self._inject(setup, env)

    def _inject(self, setup, env=None):
        if setup.uses_jitdump:
            injected = self.data.with_suffix(".jit.data")
            self.lab.run(self.program, "inject", "--jit", "-i", self.data, "-o", injected, env=env)
            self.data = injected

    def read(self, tool, *arguments, env=None):
        """Return the output of `perf script` or `perf report` on the latest recording."""
        return self.lab.run(self.program, tool, "-i", self.data, *arguments, env=env).out

    def samples(self, *arguments, env=None):
        text = self.read("script", "--no-inline", "-F", "comm,pid,tid,ip,sym", *arguments, env=env)
        samples = []
        for line in text.split("\n"):
            if line.startswith("\t"):
                samples[-1].frames.insert(0, line.strip().partition(" ")[2])
            elif head := re.fullmatch(r"\s*(.*?)\s+(\d+)/(\d+)\s*", line):
                samples.append(Sample(head[1], int(head[2]), int(head[3]), []))
        return samples

    def busy_samples(self, *arguments, env=None):
        return [
            sample for sample in self.samples(*arguments, env=env) if sample.command == BUSY_THREAD
        ]


def seen_after_attaching(setup, chain, innermost_copy):
    """Return the part of `chain` that a perf shows which has attached to a running process.

    In flat mode it names an evaluator copy that existed before, but cannot unwind it.
    """
    return chain[chain.index(innermost_copy) :] if setup == FLAT else chain


def assert_nearly_all(found, expected, at_least=50):
    """Assert that at least 95% of `found`, which has an item per sample, equals `expected`."""
    assert len(found) >= at_least, f"only {len(found)} samples"
    share = sum(item == expected for item in found) / len(found)
    commonest = Counter(map(str, found)).most_common(3)
    assert share >= 0.95, f"{share:.1%} are {expected}; the commonest are {commonest}"
    return share
