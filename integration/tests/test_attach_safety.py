"""Whatever a program is doing when `attach` arrives, its results and its output stay the same."""

import os
import re
import signal
import struct
import time
from pathlib import Path

import pytest
from support.attach import (
    MAILBOX,
    assert_right_results,
    attach_under_gdb,
    named,
    switch,
    target,
    wait_for_sleep,
)
from support.command import THROUGH_PERF, perftramp, with_own_tmp
from support.compiler import compiled
from support.lab import map_path, wait_until
from support.machine import PROGRAMS, need
from support.matrix import INTERPRETERS
from support.preload import base_python, libpython, library

PTRACE_DETACH = 17
#: The number of the system call `pause`, or of `ppoll` on aarch64.
PAUSE_CALL = "34" if os.uname().machine == "x86_64" else "73"
#: The stub's first instructions: sub rsp, 2688; and rsp, -64.
STUB_START = b"\x48\x81\xec" + struct.pack("<I", 2688) + b"\x48\x83\xe4\xc0"
#: Each state of programs/attach_states.py, and the interpreter that the default suite runs it on.
STATES = {
    "importing": "3.7",
    "raising_in_a_signal_handler": "3.9",
    "in_a_signal_handler": "3.6",
    "in_a_native_signal_handler": "3.10",
    "woken_by_signals": "3.8",
    "pausing": "3.7",
    "collecting_garbage": "3.8",
    "being_traced": "3.10",
    "forking": "3.6",
    "starting_programs": "debian",
    "starting_threads": "conda",
    "writing": "3.11",
    "writing_in_deep_calls": "3.11",
    "writing_on_a_coroutine_stack": "3.8",
    "writing_with_pwritev2": "3.7",
    "writing_with_sendmmsg": "3.10",
    "writing_with_splice": "3.6",
    "reading_random_bytes": "3.9",
    "receiving_all": "3.9",
    "blocking": "debian",
}
USUAL_THREADS = {
    "woken_by_signals": "threaded",
    "pausing": "working",
    "starting_threads": "working",
}


def stress_cases():
    for state, usual in STATES.items():
        yield pytest.param(state, usual, USUAL_THREADS.get(state, "alone"), 15)
        for version in INTERPRETERS:
            for threads in ["alone", "threaded", "working"]:
                yield pytest.param(state, version, threads, 50, marks=pytest.mark.long)


@pytest.mark.parametrize("state, version, threads, cycles", list(stress_cases()))
def test_attaching_changes_nothing_in_this_state(lab, state, version, threads, cycles):
    loops = compiled(PROGRAMS / "native_loops.c", version)
    process = lab.start(base_python(version), PROGRAMS / "attach_states.py", state, loops, threads)
    process.read_line()
    for cycle in range(cycles):
        env = {"PERFTRAMP_MODE": ["mixed", "deep", "flat"][cycle % 3]}
        for verb, expected in [("attach", "are enabled"), ("detach", "are disabled")]:
            said = switch(lab, verb, process, env=env, status=None)
            assert process.poll() is None, process.finish()
            assert expected in said
    (lab.folder / "stop").touch()
    done = process.finish()
    assert done.err == "" and int(done.out) > 0


@pytest.mark.parametrize(
    "version, runs",
    [("3.8", 30), *(pytest.param(it, 300, marks=pytest.mark.long) for it in INTERPRETERS)],
)
@pytest.mark.parametrize("threads", ["alone", "threaded"])
def test_attaching_while_the_interpreter_starts_or_shuts_down(lab, version, runs, threads):
    """The attaches start a little later each time, and so cover the whole of a short life."""
    successes = 0
    for run in range(runs):
        process = lab.start(base_python(version), PROGRAMS / "short_lived.py", threads)
        time.sleep(run % 30 * 0.002)
        while process.poll() is None:
            successes += "are enabled" in switch(
                lab, "attach", process, "--timeout", 1, status=None
            )
            switch(lab, "detach", process, "--timeout", 1, status=None)
        done = process.finish()
        assert (done.out, done.err) == ("work\nat exit\nfinaliser\n", "")
    assert successes > 0


@pytest.mark.parametrize("threads", [0, 1])
def test_a_write_that_is_blocked_on_a_full_pipe_is_never_interrupted(lab, threads):
    process = lab.start(base_python("3.9"), "-u", PROGRAMS / "targets.py", "long-write", threads)
    writing = Path(f"/proc/{process.pid}/syscall")
    wait_until(lambda: writing.read_text().split()[1:2] == ["0x1"], "the write")
    said = switch(lab, "attach", process, "--timeout", 1, status=0 if threads else 1)
    assert ("are enabled" if threads else "would lose data") in said
    assert process.finish().out == "x" * 200_000 + "\n"


def test_a_program_that_writes_to_a_slow_reader_gets_names_between_two_writes(lab):
    process = target(lab, "3.9", "slow-reader")
    for verb in ["attach", "detach", "attach"]:
        switch(lab, verb, process)
    wait_until(lambda: "after_waking" in named(lab, process), "a name")
    process.terminate()
    assert process.finish(status=-signal.SIGTERM).err == ""


def pausing_target(lab, *work):
    """Another thread says that the target is ready, possibly before the main thread pauses."""
    process = target(lab, "3.9", "pause-beside", *work)
    call = Path(f"/proc/{process.pid}/syscall")
    wait_until(lambda: call.read_text().split()[0] == PAUSE_CALL, "the pause")
    return process


def test_a_pause_of_the_main_thread_goes_on_while_another_thread_works(lab):
    process = pausing_target(lab, "write_to_slow_reader")
    for verb in ["attach", "detach", "attach"]:
        switch(lab, verb, process)
    process.send_signal(signal.SIGUSR1)
    done = process.finish()
    assert (done.out, done.err) == ("True\n", "")


def test_a_sleeping_main_thread_is_left_alone_even_if_the_active_thread_cannot_be_used(lab):
    (lab.folder / "stop").write_bytes(b"\0")
    library = compiled(PROGRAMS / "native_loops.c", "3.9")
    process = pausing_target(lab, "spin_on_small_stack", library)
    wait_until(lambda: "/stop" in Path(f"/proc/{process.pid}/maps").read_text(), "the loop")
    said = switch(lab, "attach", process, "--timeout", 2, status=None)
    process.send_signal(signal.SIGUSR1)
    assert process.finish().out == "True\n" and "stack of unknown size" in said


@pytest.mark.parametrize("event", ["signal", "progress"])
def test_a_stopped_main_thread_is_woken_only_if_another_thread_took_its_signal(lab, event):
    """The other thread is in a blocked write, so the main thread must be used. gdb holds the
    command back from releasing it, while a signal arrives or the write makes progress."""
    os.mkfifo(lab.folder / "fifo")
    process = pausing_target(lab, "write_to_fifo", "fifo")
    writer = next(
        it for it in Path(f"/proc/{process.pid}/task").iterdir() if it.name != str(process.pid)
    )
    wait_until(lambda: (writer / "syscall").read_text().startswith("1 "), "the write")
    meanwhile = f"kill -USR1 {process.pid}" if event == "signal" else "head -c 8192 fifo"
    at_release = f"break ptrace if $rdi == {PTRACE_DETACH} && $rsi == {process.pid}"
    steps = [at_release, "run", f"shell {meanwhile}", "delete", "continue"]
    assert "hit Breakpoint 1" in attach_under_gdb(lab, process, *steps)
    if event == "progress":
        assert "already" in switch(lab, "attach", process)
        process.send_signal(signal.SIGUSR1)
    assert process.finish(timeout=20).out == "True\n"


def test_a_thread_in_calls_too_deep_to_name_can_be_detached_from(lab):
    process = target(lab, "3.11", "deep-in-calls")
    switch(lab, "attach", process)
    process.write_line()
    assert process.read_line() == "ready"
    for verb in ["detach", "attach", "detach"]:
        assert "already" not in switch(lab, verb, process)
    assert_right_results(process)


def test_a_receive_that_waits_for_all_is_never_interrupted(lab):
    process = target(lab, "3.9", "long-receive")
    wait_for_sleep(process)
    assert "would lose data" in switch(lab, "attach", process, "--timeout", 1, status=1)
    assert process.finish().out == "first half, second half\n"


def in_container(lab, *noexec):
    """A process that cannot see the library, and for which these folders are mounted noexec."""
    need(os.geteuid() == 0, "root, to run as two users")
    mounts = [
        f"mount -t tmpfs -o {'noexec' if it in noexec else 'exec'} tmpfs {it}"
        for it in ["/tmp", "/var/tmp", "/dev/shm"]
    ]
    as_user = 'exec setpriv --reuid=54321 --regid=54321 --clear-groups "$@"'
    script = " && ".join([*mounts, as_user])
    program = [base_python("debian"), "-I", "-c", (PROGRAMS / "targets.py").read_text(), "busy"]
    process = lab.start(*with_own_tmp(script), *program, env={"PERFTRAMP_DIR": None})
    process.read_line()
    return process


def test_a_target_whose_tmp_is_noexec_gets_names_from_another_folder(lab):
    process = in_container(lab, "/tmp")
    record = [perftramp(), "record", "-p", process.pid, "-d", 0.5, "-f", "table", THROUGH_PERF]
    for _ in range(2):
        done = lab.run(*record, env={"PERFTRAMP_DIR": None})
        assert "step (" in done.out and "cut short" not in done.err
        assert "its images go to /var/tmp" in done.err
    assert_right_results(process)


def test_a_target_with_no_folder_for_code_is_refused_each_time_and_left_as_it_was(lab):
    process = in_container(lab, "/tmp", "/var/tmp", "/dev/shm")
    for _ in range(2):
        assert "noexec" in switch(lab, "attach", process, env={"PERFTRAMP_DIR": None}, status=1)
    assert os.listdir(f"/proc/{process.pid}/root/var/tmp") == []
    assert "perftramp-" not in Path(f"/proc/{process.pid}/maps").read_text()
    assert_right_results(process)


def test_a_library_that_is_mapped_but_not_loaded_is_not_trusted(lab):
    process = target(lab, "3.9", "half-mapped", library())
    assert "are enabled" in switch(lab, "attach", process)
    wait_until(lambda: "step" in named(lab, process), "a name")
    assert_right_results(process)


def test_the_librarys_problems_come_from_the_command_and_not_from_the_target(lab):
    process = target(lab, "3.9", "busy")
    record = [perftramp(), "record", "-p", process.pid, "-d", 0.3, "-f", "table", THROUGH_PERF]
    said = lab.run(*record, env={"PERFTRAMP_DIR": "/no/such/folder"}).err
    assert re.search(f'warning: process {process.pid}: cannot create an image in "/no/such', said)
    assert "--mode deep" not in said and "3.12" not in said
    assert_right_results(process)


@pytest.mark.parametrize("scope", ["RTLD_LOCAL", "RTLD_GLOBAL"])
@pytest.mark.parametrize(
    "version, unused", [("3.9", "3.6"), ("3.7", "3.11"), ("3.8", "3.12"), ("debian", "2.7")]
)
def test_an_unused_libpython_of_another_version_is_ignored(lab, version, unused, scope):
    process = target(lab, version, "unused-libpython", libpython(unused), scope)
    assert "are enabled" in switch(lab, "attach", process)
    wait_until(lambda: "step" in named(lab, process), "a name")
    assert_right_results(process)


def test_a_target_that_another_version_has_attached_to_is_not_written_to(lab):
    process = target(lab, "3.9", "busy")
    switch(lab, "attach", process)
    maps = Path(f"/proc/{process.pid}/maps").read_text()
    code = re.findall(r"^(\w+)-(\w+) r-xp .*/(?:libc|libm|libpython|ld-)", maps, re.M)
    last_pages = [int(end, 16) - 4096 for _, end in code]
    with open(f"/proc/{process.pid}/mem", "r+b", buffering=0) as memory:

        def contents():
            return [os.pread(memory.fileno(), 4096, at) for at in [MAILBOX, *last_pages]]

        # As the first release leaves it: its own mark, and other bytes in place of the stub.
        os.pwrite(memory.fileno(), b"pftramp1", MAILBOX)
        stub = next(
            at + page.index(STUB_START)
            for at, page in zip(last_pages, contents()[1:])
            if STUB_START in page
        )
        os.pwrite(memory.fileno(), b"\xcc" * 64, stub)
        before = contents()
        assert "another version of perftramp" in switch(lab, "detach", process, status=1)
        assert contents() == before
    assert_right_results(process)


def test_a_target_in_a_minimal_chroot_gets_names(lab):
    need(os.geteuid() == 0, "root, for chroot")
    (lab.folder / "jail/tmp").mkdir(parents=True)
    process = target(lab, "debian", "in-chroot", lab.folder / "jail")
    assert "warning" not in switch(lab, "attach", process, env={"PERFTRAMP_DIR": "/tmp"})
    names = lab.folder / "jail" / map_path(process.pid).relative_to("/")
    wait_until(lambda: "py::step:" in names.read_text(), "a name")
    assert_right_results(process)


def test_ctrl_z_cannot_leave_a_thread_stopped(lab):
    process = target(lab, "3.9", "busy")
    shown = attach_under_gdb(lab, process, "break ptrace", "run", "info proc status")
    assert int(re.search(r"SigIgn:\s+(\w+)", shown)[1], 16) >> (signal.SIGTSTP - 1) & 1
    assert_right_results(process)
