"""Under `record` and `callgrind`, a program gets each signal as often as it would alone."""

import os
import shlex
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from support.command import on_terminal, read_terminal, restore_default_sigint
from support.formats import read_folded, weight_under
from support.lab import TIMEOUT, wait_until
from support.machine import PROGRAMS, need

SIGNALS = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1]


def wrapped(command, subcommand, *arguments):
    if subcommand == "callgrind":
        need(shutil.which("valgrind"), "valgrind")
    program = [command.python, "-S", PROGRAMS / "signalled.py", *arguments]
    return [command.program, subcommand, "-o", command.folded, "--", *program]


def start_signalled(lab, words, **options):
    process = lab.start(*words, **{"preexec_fn": restore_default_sigint, **options})
    assert process.read_line().startswith("ready")
    return process


def assert_no_more_signals(process):
    """This one is passed on after any others, so a duplicate would come before it."""
    os.kill(process.pid, signal.SIGUSR2)
    assert process.read_line() == "SIGUSR2"


@pytest.mark.parametrize("subcommand", ["record", "callgrind"])
def test_a_signal_to_the_group_or_to_us_alone_reaches_the_program_once(lab, command, subcommand):
    process = start_signalled(lab, wrapped(command, subcommand))
    for number in SIGNALS:
        for send in [os.killpg, os.kill]:
            send(process.pid, number)
            assert process.read_line() == number.name
            assert_no_more_signals(process)
    assert process.finish().out == ""
    assert "leaf" in command.folded.read_text()


def test_every_signal_that_would_end_us_reaches_the_program_once(lab, command):
    harmless = ["CHLD", "CONT", "STOP", "TSTP", "TTIN", "TTOU", "URG", "WINCH"]
    # Nothing can handle SIGKILL, and SIGUSR2 serves to look for duplicates.
    others = [it for it in signal.Signals if it.name[3:] not in [*harmless, "KILL", "USR2"]]
    process = start_signalled(lab, wrapped(command, "record", "also", *map(int, others)))
    for number in others:
        for send in [os.killpg, os.kill]:
            send(process.pid, number)
            assert process.read_line() == number.name
            assert_no_more_signals(process)
    assert process.finish().out == ""
    assert "leaf" in command.folded.read_text()


@pytest.mark.parametrize("subcommand", ["record", "callgrind"])
def test_the_profile_survives_a_signal_to_the_group_that_ends_the_program(lab, command, subcommand):
    command.folded.write_text("earlier 1\n")
    process = start_signalled(lab, wrapped(command, subcommand))
    os.killpg(process.pid, signal.SIGALRM)
    assert process.wait(TIMEOUT) == 128 + signal.SIGALRM
    assert "leaf" in command.folded.read_text()


def test_any_signal_that_would_end_us_ends_the_recording_of_a_process_in_good_order(lab, command):
    target = lab.start(*command.profiled("on_request"))
    target.read_line()
    words = [command.program, "record", "-o", command.folded, "-p", target.pid]
    record = lab.start(*words, stderr=subprocess.STDOUT)
    assert "recording process" in record.read_line()
    target.write_line()
    target.read_line()
    record.send_signal(signal.SIGALRM)
    assert record.wait(TIMEOUT) == 0
    assert weight_under(read_folded(command.folded), "leaf") > 100


def test_a_program_that_starts_its_own_group_still_gets_the_jobs_signals(lab, command):
    process = start_signalled(lab, wrapped(command, "record", "own-group"))
    os.killpg(process.pid, signal.SIGINT)
    assert process.read_line() == "SIGINT"
    assert_no_more_signals(process)
    assert process.finish().out == ""


def ignore_ctrl_c():
    """As a shell script does for a command that it starts with &."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def test_an_ignored_signal_stays_ignored_until_the_program_handles_it(lab, command):
    show = ["grep", "SigIgn", "/proc/self/status"]
    alone = lab.run(*show, preexec_fn=ignore_ctrl_c).out
    recorded = command.run("record", "--", *show, preexec_fn=ignore_ctrl_c, status=None).out
    assert int(recorded.split()[1], 16) & 0x7FFFFFFF == int(alone.split()[1], 16) & 0x7FFFFFFF

    process = start_signalled(lab, wrapped(command, "record"), preexec_fn=ignore_ctrl_c)
    os.kill(process.pid, signal.SIGINT)
    os.kill(process.pid, signal.SIGUSR2)
    assert {process.read_line(), process.read_line()} == {"SIGINT", "SIGUSR2"}
    process.finish()


def ignore_children():
    """As a server does to avoid zombies. The kernel then discards each child's exit status."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)


@pytest.mark.parametrize("subcommand", ["record", "callgrind", "run"])
def test_an_ignored_sigchld_is_passed_on_and_does_not_lose_the_exit_status(command, subcommand):
    if subcommand == "callgrind":
        need(shutil.which("valgrind"), "valgrind")
    program = [command.python, "-S", PROGRAMS / "ignores_sigchld.py"]
    done = command.run(subcommand, "--", *program, preexec_fn=ignore_children, status=7)
    # Debian's valgrind is a shell script, and the shell restores the default action.
    assert done.out == "True\n" or subcommand == "callgrind"


@pytest.mark.parametrize("subcommand", ["record", "callgrind"])
def test_the_program_gets_a_session_leaders_signals_when_the_terminal_closes(
    lab, command, subcommand
):
    log = lab.folder / "log"
    log.touch()
    process, terminal = on_terminal(lab, *wrapped(command, subcommand, "log", log))
    wait_until(log.read_text, "the program")
    terminal.close()
    wait_until(lambda: "SIGCONT" in log.read_text() and "SIGHUP" in log.read_text(), "the hang-up")
    process.terminate()
    assert process.wait() == 0
    assert sorted(log.read_text().splitlines()[1:]) == ["SIGCONT", "SIGHUP", "SIGTERM"]
    assert "leaf" in command.folded.read_text()


def test_a_shell_can_stop_resume_and_interrupt_the_program(lab, command):
    shell, terminal = on_terminal(lab, "bash", "--norc", "-i")

    def type_and_expect(keys, answer):
        terminal.write(keys.encode())
        return read_terminal(terminal, until=answer)

    with terminal:
        shown = type_and_expect(shlex.join(map(str, wrapped(command, "record"))) + "\n", "ready ")
        shown += type_and_expect("first\n", "read first")
        state = Path(f"/proc/{shown.split('ready ')[1].split()[0]}/status")
        shown += type_and_expect("\x1a", "Stopped")
        wait_until(lambda: "(stopped)" in state.read_text(), "the program to stop")
        terminal.write(b"fg\n")
        wait_until(lambda: "(stopped)" not in state.read_text(), "the program to resume")
        shown += type_and_expect("\x03", "SIGINT")
        record = os.tcgetpgrp(terminal.fileno())
        os.kill(record, signal.SIGUSR2)
        shown += read_terminal(terminal, until="SIGUSR2")
        shown += type_and_expect("second\n", "read second")
        shown += type_and_expect("\x04", "wrote")
        terminal.write(b"exit\n")
        read_terminal(terminal)
    assert shell.wait() == 0
    assert shown.count("SIGINT") == 1, shown


def test_sigint_ends_the_recording_of_a_process_in_a_scripts_background(lab, command):
    target = lab.start(*command.profiled("on_request"))
    target.read_line()
    record = [command.program, "record", "-o", command.folded, "-p", target.pid]
    script = lab.start("sh", "-c", '"$@" 2>&1 & read line; kill -INT $!; wait $!', "sh", *record)
    assert "recording process" in script.read_line()
    target.write_line()
    target.read_line()
    script.write_line()
    script.finish()
    assert weight_under(read_folded(command.folded), "leaf") > 100
