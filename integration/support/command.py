"""Running the installed `perftramp` command."""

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
from .install import PROGRAMS, ROOT, need, provisioned, python_with_wheel
from .lab import TIMEOUT, Lab


def perftramp(version="3.9"):
    """The program that was installed beside that version's interpreter."""
    return python_with_wheel(version).with_name("perftramp")


def path_with_perf(lab, build):
    """The environment in which `perf` is that build."""
    folder = lab.folder / f"{build}-perf"
    folder.mkdir(exist_ok=True)
    (folder / "perf").symlink_to(provisioned(f"perf/{build}"))
    return {"PATH": f"{folder}:{os.environ['PATH']}"}


#: A command for `with_own_tmp` that lists what has been left there.
LIST_TMP = "ls -A /tmp" + (
    f" -I {shlex.quote(ROOT.parts[2])}" if ROOT.is_relative_to("/tmp") else ""
)


def with_own_tmp(script):
    """The start of a command that runs shell `script` with an empty /tmp of its own.

    The current folder stays usable, by relative paths. Later words are the script's "$@".
    """
    unshare = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
    need(subprocess.run([*unshare, "true"]).returncode == 0, "mount namespaces")
    mount = "mount -t tmpfs tmpfs /tmp"
    if ROOT.is_relative_to("/tmp"):
        # The checkout stays where it is.
        root = shlex.quote(str(ROOT))
        bind = f"mkdir -p {root} && mount --no-canonicalize --rbind . {root}"
        mount = f"(cd {root} && {mount} && {bind})"
    return [*unshare, "sh", "-c", f"{mount} || exit 99\n{script}", "sh"]


class Command:
    """The installed command, run in one test's folder."""

    def __init__(self, lab, version="3.9"):
        self.lab = lab
        self.program = perftramp(version)
        self.python = python_with_wheel(version)
        self.folded = lab.folder / "out.folded"

    def run(self, *arguments, **options):
        return self.lab.run(self.program, *arguments, **options)

    def profiled(self, *arguments):
        """The command that runs one of the programs in programs/profiled.py."""
        return [self.python, PROGRAMS / "profiled.py", *arguments]

    def record(self, command, *flags, **options):
        """The finished run, and its stacks."""
        done = self.run("record", "-o", self.folded, *flags, "--", *command, **options)
        return done, read_folded(self.folded)

    def keep(self, command, *flags, **options):
        """Record into perf.data. The maps go when the test ends."""
        result = self.record(command, "--keep-data", "perf.data", *flags, **options)
        self.adopt_maps()
        return result

    def adopt_maps(self):
        self.lab.pids.update(int(it.name.split("-")[1]) for it in self.lab.files.glob("*-*-*"))

    def report(self, *arguments, **options):
        """The finished run, and its stacks."""
        done = self.run("report", "-o", self.folded, *arguments, **options)
        return done, read_folded(self.folded)


def warnings(done):
    return "\n".join(line for line in done.warnings if line.startswith("perftramp: warning: "))


@contextmanager
def ordinary_user():
    """A Command in a folder that anybody can reach, and the options that run it as an ordinary
    user. Under root, that user has no files or processes but this test's."""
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


def heed_ctrl_c():
    """For `preexec_fn`. Tests that a shell has started in the background ignore SIGINT."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def on_terminal(lab, *command):
    """Start `command` with a terminal of its own. Returns it, and the terminal's other end."""
    ours, theirs = os.openpty()
    termios.tcsetwinsize(ours, (24, 100))
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)

    def take_terminal():
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        heed_ctrl_c()

    process = lab.start(*command, **streams, preexec_fn=take_terminal, env={"TERM": "xterm"})
    os.close(theirs)
    return process, open(ours, "r+b", buffering=0)


def read_terminal(terminal, until=None):
    """What is written there, until it has the text `until` or everybody has left."""
    text = b""
    with suppress(OSError):
        while until is None or until.encode() not in text:
            assert select.select([terminal], [], [], TIMEOUT)[0], text
            text += terminal.read(4096)
    return text.decode()
