"""Runs the installed `perftramp` command."""

import fcntl
import os
import select
import shlex
import shutil
import signal
import subprocess
import tempfile
import termios
from contextlib import contextmanager, suppress
from pathlib import Path

from .formats import read_folded
from .install import python_with_wheel
from .lab import TIMEOUT, Lab
from .machine import PROGRAMS, ROOT, need, provisioned
from .matrix import any_python

#: The samples that `record` takes in a second, except in mixed mode and with a jitdump.
DEFAULT_RATE = 965
#: Makes `record` load the hook. The Python frames are still read from memory at each sample.
WITH_HOOK = "--mode=deep"
#: Makes perf record, so that the Python frames can only come from the hook's names and call tree.
THROUGH_PERF = "--perf-arg=--sample-cpu"
#: The name under which a profile has the time that threads have used after their last sample.
ENDED_THREADS = "ended threads"


def perftramp(version=None):
    """Return the path of the command that is installed beside that version's interpreter."""
    return python_with_wheel(version or any_python()).with_name("perftramp")


def path_with_perf(lab, build):
    """Return a PATH in which `perf` is that build."""
    folder = lab.folder / f"{build}-perf"
    folder.mkdir(exist_ok=True)
    (folder / "perf").symlink_to(provisioned(f"perf/{build}"))
    return {"PATH": f"{folder}:{os.environ['PATH']}"}


def _unshare_mounts():
    """Return the start of a command line that gives the rest a mount namespace of its own."""
    unshare = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
    need(subprocess.run([*unshare, "true"]).returncode == 0, "mount namespaces")
    return unshare


def in_mount_namespace(script):
    """Return a command that runs the shell `script`, and then its further arguments."""
    return [*_unshare_mounts(), "sh", "-c", f'{script} && exec "$@"', "sh"]


#: A command for `with_own_tmp` that lists what has been left there.
LIST_TMP = "ls -A /tmp" + (
    f" -I {shlex.quote(ROOT.parts[2])}" if ROOT.is_relative_to("/tmp") else ""
)


def with_own_tmp(script):
    """Return a command that runs the shell `script` with an empty, private /tmp.

    Relative paths still reach the current folder. Arguments that are appended become "$@".
    """
    mount = "mount -t tmpfs tmpfs /tmp"
    if ROOT.is_relative_to("/tmp"):
        # Keep the checkout visible at its path.
        root = shlex.quote(str(ROOT))
        bind = f"mkdir -p {root} && mount --no-canonicalize --rbind . {root}"
        mount = f"(cd {root} && {mount} && {bind})"
    return [*_unshare_mounts(), "sh", "-c", f"{mount} || exit 99\n{script}", "sh"]


class Command:
    """The installed command, run in one test's folder."""

    def __init__(self, lab, version=None):
        version = version or any_python()
        self.lab = lab
        self.program = perftramp(version)
        self.python = python_with_wheel(version)
        self.folded = lab.folder / "out.folded"

    def run(self, *arguments, **options):
        return self.lab.run(self.program, *arguments, **options)

    def profiled(self, *arguments):
        """Return the command line that runs one of the programs in programs/profiled.py."""
        return [self.python, PROGRAMS / "profiled.py", *arguments]

    def record(self, command, *flags, **options):
        """Run `perftramp record`. Return the finished process and the folded stacks."""
        done = self.run("record", "-o", self.folded, *flags, "--", *command, **options)
        return done, read_folded(self.folded)

    def record_and_keep(self, command, *flags, **options):
        """Like `record`, but keep perf.data. The perf maps are removed when the test ends."""
        result = self.record(command, "--keep-data", "perf.data", *flags, **options)
        self.remove_maps_after_test()
        return result

    def remove_maps_after_test(self):
        self.lab.pids.update(int(path.name.split("-")[1]) for path in self.lab.files.glob("*-*-*"))

    def report(self, *arguments, **options):
        """Run `perftramp report`. Return the finished process and the folded stacks."""
        done = self.run("report", "-o", self.folded, *arguments, **options)
        return done, read_folded(self.folded)


def warnings(done):
    return "\n".join(line for line in done.warnings if line.startswith("perftramp: warning: "))


@contextmanager
def ordinary_user():
    """Yield a Command in a folder that any user can access, and the options that run it without
    privileges. If the tests run as root, that user has no files or processes except this test's."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        folder.chmod(0o777)
        shutil.copytree(python_with_wheel("debian").parents[1], folder / "venv", symlinks=True)
        shutil.copytree(PROGRAMS, folder / "programs")
        own = Lab(folder)
        own.files.chmod(0o777)
        command = Command(own, "debian")
        command.program, command.python = folder / "venv/bin/perftramp", folder / "venv/bin/python"
        command.profiled = lambda *words: [command.python, "programs/profiled.py", *words]
        user = 2_000_000 + os.getpid()
        try:
            yield command, {} if os.geteuid() else {"user": user, "group": user, "extra_groups": []}
        finally:
            own.close()


def restore_default_sigint():
    """Use as `preexec_fn`. A shell makes its background jobs, perhaps pytest, ignore SIGINT."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def on_terminal(lab, *command):
    """Start `command` on a new pseudo-terminal. Return the process and the master side."""
    ours, theirs = os.openpty()
    termios.tcsetwinsize(ours, (24, 100))
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)

    def take_terminal():
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        restore_default_sigint()

    process = lab.start(*command, **streams, preexec_fn=take_terminal, env={"TERM": "xterm"})
    os.close(theirs)
    return process, open(ours, "r+b", buffering=0)


def read_terminal(terminal, until=None):
    """Return the terminal's output, up to the text `until` or until all processes close it."""
    text = b""
    with suppress(OSError):
        while until is None or until.encode() not in text:
            assert select.select([terminal], [], [], TIMEOUT)[0], text
            text += terminal.read(4096)
    return text.decode()
