"""Switching names on and off in a process that started without them."""

import os
import re
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.attach import (
    assert_right_results,
    attach_under_gdb,
    let_it_work,
    named,
    status,
    switch,
    target,
    wait_for_sleep,
)
from support.command import (
    WITH_HOOK,
    ordinary_user,
    perftramp,
    restore_default_sigint,
    warnings,
    with_own_tmp,
)
from support.compiler import compiled
from support.formats import read_folded, weight_under
from support.install import python_with_wheel
from support.lab import DEEP, MAP, map_path, wait_until
from support.machine import PROGRAMS, ROOT, need
from support.matrix import INTERPRETERS
from support.perf import assert_nearly_all
from support.preload import base_python, compile_c_program, libpython

SOME = ["3.6", "3.8", "debian"]


def native_loop(lab, version, function):
    """The process, and a function that ends it and checks its result."""
    (lab.folder / "stop").write_bytes(b"\0")
    library = compiled(PROGRAMS / "native_loops.c", version)
    process = target(lab, version, "native-loop", library, function)
    stop = str(lab.folder / "stop")
    wait_until(lambda: stop in Path(f"/proc/{process.pid}/maps").read_text(), "the loop")

    def finish():
        with open(stop, "r+b") as file:
            file.write(b"\1")
        done = process.finish()
        assert (done.out, done.err) == ("1\n", "")

    return process, finish


def record_a_request(lab, perf, server, setup):
    with perf.attached(setup, server.pid):
        server.write_line("request")
        assert server.read_line() == "done"
    return [it.chain for it in perf.busy_samples()]


@pytest.mark.parametrize("version", INTERPRETERS)
def test_stock_perf_names_calls_that_start_after_the_attach(lab, perf, version):
    server = lab.start(base_python(version), PROGRAMS / "server.py")
    server.read_line()
    assert "names are enabled" in switch(lab, "attach", server)
    expected = ["<module>", "serve", "request", "leaf"]
    assert_nearly_all(record_a_request(lab, perf, server, MAP), expected)


def test_our_settings_apply_and_deep_mode_names_running_frames(lab, perf, setup):
    server = lab.start(
        base_python("3.9"), PROGRAMS / "server.py", env={"PERFTRAMP_DIR": "/nowhere"}
    )
    server.read_line()
    switch(lab, "attach", server, env={**setup.env, "PERFTRAMP_DIR": "files"})
    running = ["<module>", "serve"] if setup in (MAP, DEEP) else []
    assert_nearly_all(record_a_request(lab, perf, server, setup), [*running, "request", "leaf"])


@pytest.mark.parametrize("version", INTERPRETERS)
def test_detach_restores_the_interpreters_own_evaluator(lab, version):
    process = target(lab, version, "evaluator")
    steps = [
        ("detach", "are already disabled", "True"),
        ("attach", "are enabled", "False"),
        ("attach", "are already enabled", "False"),
        ("detach", "are disabled", "True"),
    ]
    for verb, said, has_own in steps:
        assert said in switch(lab, verb, process)
        process.write_line()
        assert process.read_line() == has_own
    wait_until(lambda: status(process, "Threads") == "1", "the helper thread's end")
    assert int(status(process, "SigBlk"), 16) == 0


@pytest.mark.parametrize("kind", ["busy", "threaded", "joining"])
@pytest.mark.parametrize("version", SOME)
def test_busy_and_threaded_targets_get_names(lab, version, kind):
    process = target(lab, version, kind)
    threads = status(process, "Threads")
    switch(lab, "attach", process)
    wait_until(lambda: b"py::step:" in map_path(process.pid).read_bytes(), "a name")
    wait_until(lambda: status(process, "Threads") == threads, "the helper thread's end")
    assert_right_results(process)


@pytest.mark.parametrize(
    "version, kind",
    [
        ("debian", "threaded"),
        *(
            pytest.param(version, kind, marks=pytest.mark.long)
            for version in INTERPRETERS
            for kind in ["threaded", "joining"]
            if (version, kind) != ("debian", "threaded")
        ),
    ],
)
def test_200_cycles_change_no_result(lab, version, kind):
    process = target(lab, version, kind)
    descriptors = None
    for _ in range(200):
        assert "are enabled" in switch(lab, "attach", process)
        assert "are disabled" in switch(lab, "detach", process)
        descriptors = descriptors or os.listdir(f"/proc/{process.pid}/fd")
    assert len(os.listdir(f"/proc/{process.pid}/fd")) <= len(descriptors) + 2
    assert_right_results(process)


@pytest.mark.parametrize("call, result", [("read", 3), ("poll", 1), ("select", 1), ("usleep", 0)])
def test_a_native_sleep_goes_on_as_if_nothing_had_happened(lab, call, result):
    process = target(lab, "3.9", "native-sleep", call)
    wait_for_sleep(process)
    for verb in ["attach", "detach", "attach"]:
        switch(lab, verb, process)
    process.write_line("hi")
    returned, errno, seconds = process.finish().result
    assert (returned, errno) == (result, 77) and (call != "usleep" or seconds >= 1.5)
    assert "after_waking" in named(lab, process)


def test_a_python_sleep_can_still_be_interrupted(lab, version):
    process = target(lab, version, "python-sleep")
    wait_for_sleep(process)
    switch(lab, "attach", process)
    wait_for_sleep(process)
    assert "after_waking" not in named(lab, process)
    process.send_signal(signal.SIGINT)
    process.finish()
    assert "after_waking" in named(lab, process)


def test_a_host_with_a_local_libpython_can_be_attached_to(lab):
    (lab.folder / "wait.py").write_text("def later(): pass\nprint(flush=True)\ninput()\nlater()")
    host = compile_c_program(lab, PROGRAMS / "late_host.c", "-ldl")
    process = lab.start(host, libpython("3.10"), "local", "wait.py")
    process.read_line()
    switch(lab, "attach", process)
    process.write_line()
    process.finish()
    assert "later" in named(lab, process)


def test_the_installed_package_knows_of_an_attach(lab):
    process = lab.start(python_with_wheel("3.7"), PROGRAMS / "two_copies.py")
    reading = Path(f"/proc/{process.pid}/syscall")
    wait_until(lambda: reading.read_text().startswith("0 0x0 "), "a read of its input")
    switch(lab, "attach", process)
    process.write_line()
    seen = process.finish().result
    assert (seen["copies"], seen["before"], seen["after"]) == (2, True, False)
    assert "first" in named(lab, process) and "second" not in named(lab, process)


def test_a_process_of_another_user_in_its_own_tmp_gets_a_copy_of_the_library(lab):
    need(os.geteuid() == 0, "root, to run as two users")
    code = "def later(): pass\nprint(flush=True)\ninput()\nlater()\nprint(flush=True)\ninput()"
    own_tmp = with_own_tmp('exec setpriv --reuid=54321 --regid=54321 --clear-groups "$@"')
    process = lab.start(*own_tmp, base_python("debian"), "-I", "-c", code)
    process.read_line()
    switch(lab, "attach", process, env={"PERFTRAMP_DIR": "/tmp"})
    process.write_line()
    process.read_line()
    assert "py::later:" in Path(f"/proc/{process.pid}/root{map_path(process.pid)}").read_text()


@pytest.mark.parametrize("version", SOME)
def test_a_target_without_a_safe_point_runs_on_and_is_not_switched_later(lab, version):
    process, finish = native_loop(lab, version, "spin")
    assert "no safe point" in switch(lab, "attach", process, "--timeout", "1", status=1)
    finish()
    assert not lab.has_written(map_path(process.pid))


def test_ctrl_c_takes_the_request_back(lab):
    process, finish = native_loop(lab, "3.9", "spin")
    command = lab.start(
        perftramp(), "attach", process.pid, "--timeout", 600, preexec_fn=restore_default_sigint
    )
    memory = Path(f"/proc/{process.pid}/maps")
    wait_until(lambda: "6a5c0e7f0000-" in memory.read_text(), "the mailbox")
    command.send_signal(signal.SIGINT)
    assert "is unchanged" in command.finish(status=128 + signal.SIGINT).err
    finish()
    assert not lab.has_written(map_path(process.pid))


@pytest.mark.parametrize(
    "where, cause",
    [("on_small_stack", "stack of unknown size"), ("in_restartable_sequence", "restartable")],
)
def test_a_thread_that_could_not_take_a_detour_is_left_alone(lab, where, cause):
    process, finish = native_loop(lab, "3.9", where)
    said = switch(lab, "attach", process, "--timeout", "1", status=1)
    assert "no safe point" in said and cause in said
    finish()


@contextmanager
def held_up(lab, more_threads, cause):
    """A process whose main thread sleeps, and whose GIL an attach could not get."""
    (lab.folder / "stop").write_bytes(b"\0")
    library = compiled(PROGRAMS / "native_loops.c", "3.9")
    process = target(lab, "3.9", "held-up", library, more_threads)
    wait_for_sleep(process)
    process.send_signal(signal.SIGUSR1)
    wait_until(lambda: "/stop" in Path(f"/proc/{process.pid}/maps").read_text(), "the loop")
    assert cause in switch(lab, "attach", process, "--timeout", "1", status=1)
    yield process
    with open(lab.folder / "stop", "r+b") as file:
        file.write(b"\1")


def test_a_signal_wakes_the_main_thread_while_the_request_waits_for_the_gil(lab):
    with held_up(lab, "allowed", "holds the GIL") as process:
        process.send_signal(signal.SIGINT)
    assert process.finish().err == "" and not lab.has_written(map_path(process.pid))


def test_where_no_thread_can_be_started_none_of_the_programs_waits_for_the_gil(lab):
    with held_up(lab, "refused", "cannot start the thread") as process:
        for thread in os.listdir(f"/proc/{process.pid}/task"):
            blocked = int(status(SimpleNamespace(pid=thread), "SigBlk"), 16)
            assert blocked == 1 << (signal.SIGUSR1 - 1)
        process.send_signal(signal.SIGINT)
    assert process.finish().err == "" and not lab.has_written(map_path(process.pid))


def test_record_attaches_to_a_family_and_leaves_each_as_it_found_it(lab):
    process = target(lab, "debian", "family")
    early = int(process.read_line())
    record = [perftramp(), "record", "-p", process.pid, "-o", "out.folded", WITH_HOOK]
    printed = lab.run(*record, "--dry-run").out
    assert re.findall(r" attach (\d+);", printed) == [str(process.pid), str(early)]
    recording = lab.start(*record, preexec_fn=restore_default_sigint)
    assert "recording process" in recording.read_line(recording.stderr)
    process.write_line()
    late = int(process.read_line())
    lab.pids.update([early, late])
    let_it_work(late, 30)
    recording.send_signal(signal.SIGINT)
    assert warnings(recording.finish()) == ""
    stacks = read_folded(lab.folder / "out.folded")
    in_step = weight_under(stacks, "family", "family.<locals>.fork_worker", "step")
    assert in_step > 0.8 * sum(stacks.values()) > 100
    for pid in process.pid, early, late:
        assert "already disabled" in lab.run(perftramp(), "detach", pid).err

    switch(lab, "attach", process)
    lab.run(*record, "--duration", 0.2)
    assert "already enabled" in switch(lab, "attach", process)
    assert "already disabled" in lab.run(perftramp(), "detach", early).err


def test_a_thread_that_holds_the_lock_of_the_pending_calls_never_waits_for_it(lab, version):
    process, finish = native_loop(lab, version, "queue_calls")
    for _ in range(15):
        switch(lab, "attach", process)
        switch(lab, "detach", process)
    finish()


@pytest.mark.parametrize("version", ["3.12", "3.13"])
def test_a_pending_call_is_queued_while_a_helper_thread_waits_for_the_gil(lab, version):
    process, finish = native_loop(lab, version, "serve_calls_on_request")

    def leaves_a_helper_thread():
        return "holds the GIL" in switch(lab, "attach", process, "--timeout", 1, status=1)

    wait_until(leaves_a_helper_thread, "the helper thread")
    with open(lab.folder / "stop", "r+b") as file:
        file.write(b"\2")
    assert " enabled in process" in switch(lab, "attach", process)
    assert " disabled in process" in switch(lab, "detach", process)
    finish()


@pytest.mark.parametrize("kind", ["threaded", "joining"])
def test_the_target_survives_our_death_at_every_step(lab, kind):
    """gdb kills the command just after its first, second... call of ptrace."""
    killed = 0
    while True:
        process = target(lab, "3.9", kind)
        # Of the calls that write one word of the stub each, only a few count.
        counted = "break ptrace if $rdi != 5 || $rdx % 512 == 0"
        steps = [counted, f"ignore 1 {killed}", "run", "finish", "kill"]
        shown = attach_under_gdb(lab, process, *steps)
        assert " enabled in process" in switch(lab, "attach", process)
        assert_right_results(process)
        if "killed]" not in shown:
            break
        killed += 1
    assert killed >= 14


def test_processes_that_cannot_be_switched_are_explained_and_left_alone(lab):
    wait = ["-c", "import sys; print(1); sys.stdout.flush(); sys.stdin.read()"]
    cases = [
        (["sh", "-c", "echo; read line; true"], "contains no CPython"),
        ([base_python("3.5"), *wait], "an old version of Python"),
        (["env", "PERFTRAMP_BUILTIN=1", base_python("3.12"), *wait], "without that variable"),
    ]
    for command, said in cases:
        process = lab.start(*command)
        process.read_line()
        assert said in switch(lab, "attach", process, status=1)
        assert process.finish().err == ""
    assert "is not running" in switch(lab, "attach", process, status=1)


def test_a_stopped_process_stays_stopped_and_a_bad_setting_changes_nothing(lab):
    process = target(lab, "3.9", "threaded")
    process.send_signal(signal.SIGSTOP)
    wait_until(lambda: status(process, "State").startswith("T"), "the stop")
    assert "kill -CONT" in switch(lab, "attach", process, status=1)
    wait_until(lambda: status(process, "State").startswith("T"), "the stop")
    process.send_signal(signal.SIGCONT)
    said = switch(lab, "attach", process, env={"PERFTRAMP_MODE": "depe"}, status=1)
    assert "use one of: mixed" in said
    thread = max(os.listdir(f"/proc/{process.pid}/task"), key=lambda it: it != str(process.pid))
    assert f"of process {process.pid}" in lab.run(perftramp(), "attach", thread, status=1).err
    assert "already disabled" in switch(lab, "detach", process)
    assert_right_results(process)


@pytest.mark.parametrize("kind", ["busy", "joining"])
def test_a_library_that_cannot_be_loaded_is_explained(lab, kind):
    for folder in "bin", "perftramp":
        (lab.folder / folder).mkdir()
    (lab.folder / "perftramp/_native.so").write_text("damaged")
    process = target(lab, "3.9", kind)
    done = lab.run(shutil.copy(perftramp(), lab.folder / "bin"), "attach", process.pid, status=1)
    assert re.search(r"cannot load the library: /\S+/_native.so: file too short; ", done.err)
    assert_right_results(process)


def test_a_refused_ptrace_is_explained(lab):
    process = target(lab, "3.9", "busy")
    script = ["-ex", "shell echo attached; read line", "-ex", "detach"]
    gdb = lab.start("gdb", "-batch", "-nx", "-readnever", "-p", process.pid, *script)
    while gdb.read_line() != "attached":
        pass
    assert f"process {gdb.pid} is tracing it" in switch(lab, "attach", process, status=1)
    gdb.finish()
    if os.geteuid() == 0:
        with ordinary_user() as (command, as_user):
            said = command.run("attach", process.pid, status=1, **as_user).err
        assert "was refused" in said and "as root" in said
    assert_right_results(process)


def test_the_example_can_be_attached_to(lab):
    service = lab.start(base_python("conda"), ROOT / "examples/service.py")
    service.read_line()
    switch(lab, "attach", service)
    wait_until(lambda: b"py::Cart.total:" in map_path(service.pid).read_bytes(), "a name")
