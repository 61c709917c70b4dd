"""Exceptions, thread exit, backtrace() and gdb pass through trampolines."""

import os
import re
import shutil

import pytest
from support.compiler import compiled
from support.files import read_jitdump, read_map
from support.lab import FLAT, SETUPS, Setup, cases_of, map_path
from support.machine import PROGRAMS, need, run_tool

UNWINDING = PROGRAMS / "unwinding.py"
ANONYMOUS = Setup("no-image", settings={"PERFTRAMP_IMAGE": "0"})


@pytest.fixture
def unwind(lab, python, version, setup):
    path = f"{PROGRAMS}:{compiled(PROGRAMS / 'unwinders.cpp', version).parent}"

    def run(check, *wrapper):
        return lab.run(*wrapper, python, UNWINDING, check, env={**setup.env, "PYTHONPATH": path})

    return run


@pytest.mark.parametrize("setup", cases_of([*SETUPS, ANONYMOUS]))
def test_unwinding_runs_destructors_and_reaches_the_start(unwind):
    assert unwind("exception").result == [42, 1]
    assert unwind("thread_exit").result == 1
    assert 0 < unwind("backtrace").result < 64


def test_without_proc_the_unwind_rules_are_registered_with_libgcc(unwind):
    without_proc = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs none /proc && exec "$@"', "sh"]
    done = unwind("exception", *without_proc)
    assert (done.result, done.err) == ([42, 1], "")


def test_a_backtrace_is_whole_at_every_instruction(lab, unwind, setup):
    done = unwind("every_instruction")
    lost, visited = done.result
    if setup.uses_jitdump:
        functions = read_jitdump(lab.files / f"jit-{done.pid}.dump")["functions"]
        entries = [(it["address"], len(it["code"]), it["name"]) for it in functions]
    else:
        entries = read_map(map_path(done.pid))
    ((start, size),) = [(start, size) for start, size, name in entries if "::inner:" in name]
    assert lost == 0 and sum(start <= address < start + size for address in visited) >= 5
    if setup == FLAT:
        start, size = [(start, size) for start, size, name in entries if "::outer:" in name][1]
        assert sum(start <= address < start + size for address in visited) >= 100


def test_a_child_forked_while_a_thread_unwinds_can_unwind(lab, unwind):
    # conda-forge's unwinder takes the loader's lock, so with that the child hangs even without us.
    libraries = [f"-print-file-name={it}" for it in ["libgcc_s.so.1", "libstdc++.so.6"]]
    lab.variables["LD_PRELOAD"] = ":".join(run_tool(["gcc", it]).strip() for it in libraries)
    assert unwind("fork_while_throwing").err == ""


@pytest.mark.parametrize("runs", [8, pytest.param(200, marks=pytest.mark.long)])
@pytest.mark.slow
def test_daemon_threads_end_at_exit(lab, python, setup, runs):
    for _ in range(runs):
        assert lab.run(python, UNWINDING, "daemons", env=setup.env).err == ""


def assert_gdb_shows(text, innermost):
    frames = re.findall(r"^#\d+ +(?:0x\w+ in )?(py::[^:]+|\S+)", text, re.M)
    python = [frame[4:] for frame in frames if frame.startswith("py::")]
    assert python == ["<module>", "run_named", innermost, "outer", "inner"][::-1]
    assert frames[-1] in ("main", "_start") and "??" not in frames[: frames.index("py::<module>")]


def gdb():
    need(shutil.which("gdb"), "gdb")
    return ["gdb", "-nx", "-batch", "-iex", "set auto-load off"]


@pytest.mark.slow
def test_gdb_attaches_and_shows_names(lab, python, setup):
    need(os.geteuid() == 0, "root, to attach")
    program = lab.start(python, UNWINDING, "wait", env=setup.env)
    program.read_line()
    assert_gdb_shows(lab.run(*gdb(), "-p", program.pid, "-ex", "bt").out, "wait")


@pytest.mark.parametrize("version", ["3.9"])
def test_gdb_runs_a_program_and_shows_names(lab, python, setup):
    commands = ["-ex", "run", "-ex", "bt", "--args", python, UNWINDING, "stop"]
    assert_gdb_shows(lab.run(*gdb(), *commands, env=setup.env).out, "stop")
