"""`perftramp top`, on a pseudo-terminal and without one."""

import re
import select
import signal
import sys
import termios
import time

import pyte
import pytest
from support.command import on_terminal
from support.lab import TIMEOUT
from support.machine import PROGRAMS

LEAVE_ALTERNATE_SCREEN, SHOW_CURSOR, HIDE_CURSOR = b"\x1b[?1049l", b"\x1b[?25h", b"\x1b[?25l"


class Terminal:
    def __init__(self, lab, *command):
        self.process, self.file = on_terminal(lab, *command)
        self.screen, self.received = pyte.Screen(100, 24), b""
        self.stream, self.shown_bytes = pyte.ByteStream(self.screen), 0

    def read(self, timeout):
        if select.select([self.file], [], [], timeout)[0]:
            self.received += self.file.read(65536)
            # Each update ends by hiding the cursor. One that has only partly arrived is held back.
            end = max(self.shown_bytes, self.received.rfind(HIDE_CURSOR))
            self.stream.feed(self.received[self.shown_bytes : end])
            self.shown_bytes = end

    def wait_for(self, pattern):
        deadline = time.monotonic() + TIMEOUT
        while not re.search(pattern, text := "\n".join(self.screen.display)):
            assert time.monotonic() < deadline, text
            self.read(0.1)
        return text

    def finish(self):
        """Return the exit status, having checked that the terminal is as it was."""
        with self.file, pytest.raises(OSError):
            while True:
                flags = termios.tcgetattr(self.file)[3]
                self.read(TIMEOUT)
        assert flags & termios.ECHO and flags & termios.ICANON
        assert LEAVE_ALTERNATE_SCREEN in self.received
        assert self.received.rfind(SHOW_CURSOR) > self.received.rfind(HIDE_CURSOR)
        return self.process.wait()


def busy_target(lab, command):
    target = lab.start(command.python, PROGRAMS / "waiters.py", "busy_and_idle")
    target.read_line()
    return target


def test_keys_sort_filter_and_pause(lab, command):
    terminal = Terminal(lab, command.program, "top", "-p", busy_target(lab, command).pid)
    busy, idle = r"▼self.*\n.*%  +(CPU|GIL)? *spinner \(", r"% +[\d.]+% +lock +\d+  idle one"
    terminal.wait_for(rf"3 threads[\s\S]*{busy}[\s\S]*{idle}")
    terminal.file.write(b"w")
    terminal.wait_for(r"▼waiting.*\n.* lock  (Thread|Event|Condition)\.")
    terminal.file.write(b"/SPIN\r")
    terminal.wait_for(r"function *\n.*spinner.*\n *\n[\s\S]*filter: SPIN \(")
    terminal.file.write(b" ")
    paused, until = terminal.wait_for("PAUSED"), time.monotonic() + 1.2
    while time.monotonic() < until:
        terminal.read(0.1)
    assert terminal.wait_for("PAUSED") == paused
    terminal.file.write(b"q")
    assert terminal.finish() == 0


@pytest.mark.parametrize("ending", ["Ctrl-C", "SIGTERM", "SIGUSR1", "the target's exit"])
@pytest.mark.parametrize("mode", [None, "deep"])
def test_the_terminal_and_the_target_are_restored(lab, command, ending, mode):
    target = busy_target(lab, command)
    lab.variables["PERFTRAMP_MODE"] = mode
    terminal = Terminal(lab, command.program, "top", "-p", target.pid)
    terminal.wait_for("q quit")
    if ending == "Ctrl-C":
        terminal.file.write(b"\x03")
    elif ending.startswith("SIG"):
        terminal.process.send_signal(getattr(signal, ending))
    else:
        target.kill()
    assert terminal.finish() == 0
    assert target.poll() or "already disabled" in command.run("detach", target.pid).err


def test_a_commands_output_follows_the_table_and_ctrl_c_reaches_it(lab, command):
    terminal = Terminal(lab, command.program, "top", "--", *command.profiled("until_stopped"))
    terminal.wait_for(r"until_stopped \(")
    terminal.file.write(b"\x03")
    assert terminal.finish() == 5
    assert re.search(rb"\d+\r\n$", terminal.received.rpartition(LEAVE_ALTERNATE_SCREEN)[2])


@pytest.mark.parametrize("has_perf_events", [True, False])
def test_without_a_terminal_plain_snapshots_are_printed(lab, command, has_perf_events):
    prefix = [] if has_perf_events else [sys.executable, PROGRAMS / "forbid_perf_events.py"]
    done = lab.run(*prefix, command.program, "top", "-p", busy_target(lab, command).pid, "-d", 2.2)
    assert len(re.findall(r"function\n.*spinner \(", done.out)) == 2 and "\x1b" not in done.out
    assert ("no native or kernel frames" in done.err) != has_perf_events


def test_ctrl_c_works_while_the_command_reads_the_terminal(lab, command):
    program = [command.python, "-c", "open('/dev/tty').read()"]
    terminal = Terminal(lab, command.program, "top", "--", *program)
    terminal.wait_for(r"<module> \(")
    terminal.file.write(b"\x03")
    assert terminal.finish() != 0 and b"KeyboardInterrupt" in terminal.received
