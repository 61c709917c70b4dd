"""Runs a test's programs in a temporary folder, and cleans up their processes and files."""

import json
import os
import re
import select
import signal
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from .machine import PROGRAMS, ROOT
from .matrix import MODES, ROWS, by_default

TIMEOUT = 120
FILE_OF_PROCESS = re.compile(r"(?:perf|perftramp|jit|jitted)-(\d+)[-.]")


@dataclass(frozen=True)
class Setup:
    """A back end and settings for perftramp, with the `perf record` options that suit them."""

    name: str
    backend: str = "perf"
    settings: dict = field(default_factory=dict)
    record: tuple = ("--call-graph", "dwarf")

    @property
    def variable(self):
        """The environment variable that enables this back end."""
        return "PYTHON_PERF_JIT_SUPPORT" if self.uses_jitdump else "PYTHONPERFSUPPORT"

    @property
    def env(self):
        return {self.variable: "1", **self.settings}

    @property
    def uses_jitdump(self):
        return self.backend == "perf_jit"


#: Nothing but the variable. The automatic choice is deep mode, with native frames where they fit.
MAP = Setup("map")
MIXED = Setup("mixed", settings={"PERFTRAMP_MODE": "mixed"})
JITDUMP = Setup("jitdump", "perf_jit", record=("-k", "1", "--call-graph", "dwarf"))
DEEP = Setup("deep", settings={"PERFTRAMP_MODE": "deep"}, record=("--call-graph", "dwarf,2048"))
LINES = Setup("lines", settings={**DEEP.settings, "PERFTRAMP_LINES": "1"}, record=DEEP.record)
FLAT = Setup("flat", settings={"PERFTRAMP_MODE": "flat"})
PLAIN = Setup("plain", settings=FLAT.settings, record=())
#: The modes of matrix.txt, in which every failure case runs. Each is the constant of its name
#: above.
SETUPS = [globals()[mode.upper()] for mode in MODES]


def cases_of(setups):
    """Return `setups` as parameters, of which the default suite leaves out the long modes."""
    long_modes = [mode for mode in MODES if ROWS["mode", mode].is_long]
    return by_default(*[setup for setup in setups if setup.name not in long_modes], among=setups)


#: These need an interpreter with frame pointers.
FRAME_POINTERS = Setup("fp", record=("-g",))
NO_IMAGE = Setup("fp-no-image", settings={"PERFTRAMP_IMAGE": "0"}, record=("-g",))


@dataclass
class Finished:
    pid: int
    status: int
    out: str
    err: str

    @property
    def result(self):
        """The last line of output, as JSON."""
        return json.loads(self.out.splitlines()[-1])

    @property
    def warnings(self):
        return [line for line in self.err.splitlines() if line.startswith("perftramp: ")]


class Process(subprocess.Popen):
    def read_line(self, stream=None):
        """Return the next line of `stream`, which is stdout by default. Nothing is buffered, so
        `finish` gets the rest."""
        line, stream = b"", stream or self.stdout
        while not line.endswith(b"\n"):
            assert select.select([stream], [], [], TIMEOUT)[0], "no output"
            byte = os.read(stream.fileno(), 1)
            assert byte, f"ended early: {self.stderr.read().decode(errors='replace')}"
            line += byte
        return line.decode().rstrip("\n")

    def write_line(self, line=""):
        self.stdin.write(f"{line}\n".encode())
        self.stdin.flush()

    def finish(self, status=0, timeout=TIMEOUT):
        """Wait for the process to exit with `status`, or with any status if that is None."""
        outputs = self.communicate(timeout=timeout)
        out, err = (output.decode(errors="surrogateescape") for output in outputs)
        assert status in (None, self.returncode), (
            f"status {self.returncode}\n{out[-2000:]}{err[-4000:]}"
        )
        return Finished(self.pid, self.returncode, out, err)


class Lab:
    """One test's working folder and processes, each of which gets its own process group.

    `files` is their PERFTRAMP_DIR. `close` kills what still runs, and removes its files in /tmp.
    """

    def __init__(self, folder):
        self.folder = folder
        self.files = folder / "files"
        self.files.mkdir()
        #: Processes whose files in /tmp are removed at the end.
        self.pids = set()
        #: Environment variables for every process of the test.
        self.variables = {}
        self._started = []
        self._start = self.files.stat().st_mtime_ns

    def has_written(self, path):
        """Return whether `path` was written during this test. Process ids are reused, so /tmp may
        hold an older process's file."""
        return path.exists() and path.stat().st_mtime_ns >= self._start

    def environment(self, extra=None):
        env = inherited_environment()
        env.update(HOME=self.folder, PERFTRAMP_DIR=self.files, PYTHONPATH=PROGRAMS)
        env.update({"LC_ALL": "C.UTF-8", "DEBUGINFOD_URLS": "", **self.variables, **(extra or {})})
        return {key: str(value) for key, value in env.items() if value is not None}

    def start(self, *command, env=None, **options):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        options = {"cwd": self.folder, "start_new_session": True, **pipes, **options}
        process = Process([str(word) for word in command], env=self.environment(env), **options)
        self._started.append(process)
        self.pids.add(process.pid)
        return process

    def run(self, *command, status=0, timeout=TIMEOUT, **options):
        return self.start(*command, **options).finish(status, timeout)

    def close(self):
        for process in self._started:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
            with process:
                pass
        for name in os.listdir("/tmp"):
            if (made := FILE_OF_PROCESS.match(name)) and int(made[1]) in self.pids:
                with suppress(OSError):
                    os.unlink(f"/tmp/{name}")


def inherited_environment():
    """Return this process's environment, without the settings of Python and of perftramp."""
    prefixes = ("PYTHON", "PERFTRAMP_")
    return {key: value for key, value in os.environ.items() if not key.startswith(prefixes)}


def map_path(pid):
    return Path(f"/tmp/perf-{pid}.map")


def wait_until(condition, what):
    deadline = time.monotonic() + TIMEOUT
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.01)
    return value


def remove_maps_of_descendants(since, until):
    """Remove the maps of dead processes that ran this checkout's programs or environments, and were
    last written between those times."""
    for path in Path("/tmp").glob("perf-[0-9]*.map"):
        with suppress(OSError):
            dead = not Path("/proc", path.stem[len("perf-") :]).exists()
            if dead and path.is_file() and since <= path.stat().st_mtime <= until:
                if b":" + bytes(ROOT) + b"/" in path.read_bytes():
                    path.unlink()
