"""`perftramp dump --core` explains a crash, and `record` says how to use it."""

import json
import os
import random
import re
import resource
import shutil
import signal
from pathlib import Path

import pytest
from support.command import perftramp
from support.dump import (
    HANGS,
    PYTHON_CALLERS,
    VERSIONS_WITH_2_7,
    build_hangs,
    gcore,
    line_of,
    names,
    own_frames,
    start_hang,
    wait_for_threads,
)
from support.machine import PROGRAMS, need
from support.matrix import INTERPRETERS, any_python, by_default
from support.preload import base_python


def core_limit(size):
    """Return the options that start a process with that limit on the size of its core."""
    pattern = Path("/proc/sys/kernel/core_pattern").read_text()
    need(pattern.startswith("core"), "a kernel.core_pattern that writes to the working folder")
    return {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_CORE, (size, size))}


def crash(lab, function="crash", version=None, scene="native_in_thread", flags=()):
    """Return the kernel's core of a call of that function of hangs.c."""
    program = [
        base_python(version or any_python()),
        *flags,
        HANGS,
        scene,
        build_hangs(lab),
        function,
    ]
    lab.run(*program, status=-signal.SIGSEGV, **core_limit(resource.RLIM_INFINITY))
    (core,) = lab.folder.glob("core*")
    return core


def read(lab, core, *flags):
    done = lab.run(perftramp(), "dump", "--json", "--core", core, *flags)
    return json.loads(done.out)["threads"], done.err


@pytest.mark.parametrize("version", VERSIONS_WITH_2_7)
def test_a_crash_names_its_thread_signal_and_functions(lab, version):
    core = crash(lab, version=version)
    (crashed, *others), warnings = read(lab, core, "--locals")
    assert warnings == ""
    assert crashed["name"] == "worker"
    assert crashed["signal"] == {"number": 11, "name": "SIGSEGV", "address": 16}
    assert own_frames(crashed) == ["parse_row", "crash", *PYTHON_CALLERS[:-1]]
    assert crashed["frames"][0]["line"] == line_of("faults")
    assert [(it["name"], it.get("signal")) for it in others] == [
        ("MainThread", None),
        ("idle", None),
    ]

    text = lab.run(perftramp(), "dump", "--locals", "--core", core).out
    assert re.search(r'"worker": running.*, got SIGSEGV at address 0x10\n    parse_row ', text)
    assert "argument order_id = 4711\n        argument query = 'select 1'\n" in text
    assert "hangs.so crash" not in text
    core.unlink()


def test_a_crash_is_seen_through_the_handler_that_raises_it_again(lab):
    (crashed, *_), _ = read(lab, crash(lab, flags=["-X", "faulthandler"]))
    assert "sender" in crashed["signal"] and crashed["state"] == "running"
    assert own_frames(crashed) == ["parse_row", "crash", *PYTHON_CALLERS[:-1]]


def test_a_call_of_a_null_pointer_has_its_caller(lab):
    (crashed,), _ = read(lab, crash(lab, "call_null", scene="native"))
    assert crashed["frames"][0]["address"] == 0
    assert own_frames(crashed) == ["[inferred callers]", "call_null", *PYTHON_CALLERS]


def test_a_stack_overflow_is_shortened_and_has_its_python_frames(lab):
    text = lab.run(perftramp(), "dump", "--core", crash(lab, "overflow", scene="native")).out
    assert re.search(r"overflow \(.*\n    \[that frame repeats \d+ more times\]\n.*", text)
    assert f"handle ({HANGS}:" in text and len(text.splitlines()) < 40


@pytest.mark.parametrize("version", by_default("3.11", among=VERSIONS_WITH_2_7))
def test_a_core_of_gcore_has_what_the_process_had(lab, version):
    process = start_hang(lab, base_python(version), "native", build_hangs(lab), "deadlock")
    live = wait_for_threads(
        lab,
        process.pid,
        lambda threads: sum("waits_for" in it for it in threads.values()) == 2,
        flags=["--native", "--locals"],
    )
    core = gcore(lab, process.pid)
    process.kill()

    threads, warnings = read(lab, core, "--locals")
    assert warnings == ""
    for stored, running in zip(threads, live.values(), strict=True):
        assert {**stored, "name": None} == {**running, "name": None}

    core.unlink()


@pytest.mark.parametrize("version", by_default("3.11", "3.13", among=INTERPRETERS[1:]))
def test_a_core_that_has_lost_its_list_of_threads_still_has_python_frames(lab, version):
    process = start_hang(lab, base_python(version), "threads", 2)
    core = gcore(lab, process.pid)
    # gdb writes that list last.
    notes = int(re.search(r"NOTE +(0x\w+)", lab.run("readelf", "-lW", core).out)[1], 16)
    os.truncate(core, notes)

    threads, warnings = read(lab, core)
    assert "truncated" in warnings and "list of threads" in warnings
    assert [it["name"] for it in threads] == ["MainThread", "idle-0", "idle-1"]
    assert names(threads[0])[-2:] == ["threads", "<module>"]
    core.unlink()


@pytest.mark.parametrize("version", by_default("3.14", among=["3.9", "3.13", "3.14", "3.15"]))
def test_a_core_has_the_suspended_tasks(lab, version):
    program = [base_python(version), PROGRAMS / "awaiters.py", "idle", "asyncio", 5]
    process = lab.start(*program, **core_limit(resource.RLIM_INFINITY))
    process.read_line()
    process.send_signal(signal.SIGABRT)
    process.wait()

    (core,) = lab.folder.glob("core*")
    text = lab.run(perftramp(), "dump", "--tasks", "--core", core).out
    assert f"got SIGABRT from process {os.getpid()}" in text
    assert text.count("    forever (") >= 5


def test_a_missing_or_changed_library_is_named_and_can_be_supplied(lab):
    core, library = crash(lab, scene="native"), lab.folder / "hangs.so"
    originals = lab.folder / "originals"
    originals.mkdir()
    shutil.move(library, originals)

    for cause in "missing or unreadable", "changed since the core was written":
        (thread,), warnings = read(lab, core)
        assert f"{cause}: {library};" in warnings
        assert (thread["frames"][0]["name"], thread["frames"][0]["library"]) == (
            "[unknown]",
            str(library),
        )
        assert "ffi_call" in names(thread) and own_frames(thread)[-4:] == PYTHON_CALLERS
        build_hangs(lab, "-O0")

    (thread,), warnings = read(lab, core, "--sysroot", originals)
    assert (warnings, own_frames(thread)) == ("", ["parse_row", "crash", *PYTHON_CALLERS])


def test_a_truncated_core_gives_what_is_left(lab):
    core = crash(lab)
    size = core.stat().st_size
    for left in size - 200_000, size // 2, 100_000:
        os.truncate(core, left)
        (crashed, *_), warnings = read(lab, core)
        assert f"truncated: it has {left} of {size} bytes" in warnings
        assert (crashed["signal"]["name"], names(crashed)[0]) == ("SIGSEGV", "parse_row")

    os.truncate(core, 200)
    assert "cut short" in lab.run(perftramp(), "dump", "--core", core, status=1).err


def test_damaged_memory_gives_a_dump_or_an_error(lab):
    core = crash(lab, scene="native")
    whole = core.read_bytes()
    used = [at for at in range(0, len(whole) - 8, 8) if any(whole[at : at + 8])]
    choices = random.Random(1)
    for _ in range(8):
        damaged = bytearray(whole)
        for at in choices.sample(used, len(used) // 50):
            other = choices.choice(used)
            damaged[at : at + 8] = choices.choice([whole[other : other + 8], b"\xff" * 8, bytes(8)])
        core.write_bytes(damaged)
        done = lab.run(perftramp(), "dump", "--locals", "--tasks", "--core", core, status=None)
        assert (done.status, "Thread" in done.out) in [(0, True), (1, False)], done.err


def test_record_gives_the_command_that_shows_a_crash(lab):
    program = [base_python(any_python()), HANGS, "native", build_hangs(lab), "crash"]
    record = [perftramp(), "record", "-o", "out.folded", "--", *program]
    status = 128 + signal.SIGSEGV
    said = lab.run(*record, status=status, **core_limit(0)).err
    assert re.search(r"killed by SIGSEGV; it left no core file.*`ulimit -c unlimited`", said)

    said = lab.run(*record, status=status, **core_limit(resource.RLIM_INFINITY)).err
    arguments = re.search(r"killed by SIGSEGV; to see its stack, run `perftramp (.*)`", said)[1]
    assert "parse_row" in lab.run("sh", "-c", f"{perftramp()} {arguments}").out


def test_record_says_that_a_running_process_was_killed(lab):
    process = start_hang(lab, base_python(any_python()), "native", build_hangs(lab), "spin")
    record = lab.start(perftramp(), "record", "-o", "out.folded", "-p", process.pid)
    while "recording process" not in record.read_line(record.stderr):
        pass
    process.kill()
    assert f"process {process.pid} was killed by SIGKILL" in record.finish(status=None).err
