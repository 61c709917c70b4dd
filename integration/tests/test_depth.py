"""Deep calls are named while the stack has room. Deeper ones are marked and warned of."""

import re
import resource
import shutil
from pathlib import Path

import pytest
from support.command import Command, warnings
from support.compiler import compiled
from support.install import python_with_tools, python_with_wheel
from support.lab import DEEP, FRAME_POINTERS, MAP, MIXED, Setup
from support.machine import PROGRAMS, need
from support.matrix import INLINES_CALLS, by_default
from support.perf import assert_nearly_all

DEPTHS = PROGRAMS / "depths.py"
TOO_DEEP = "<calls too deep to name>"
#: 3.11 alone runs Python calls without C stack when it has no hook.
both_kinds_of_version = pytest.mark.parametrize("version", by_default("3.9", "3.11"))
both_kinds_of_trampoline = pytest.mark.parametrize("setup", [MAP, DEEP])


def library(name, *flags):
    return compiled(PROGRAMS / name, "3.9", *flags)


def limit_stack():
    resource.setrlimit(resource.RLIMIT_STACK, (8 << 20, 64 << 20))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


@pytest.fixture
def options():
    return {"env": {"STACK_TOOLS": library("stack_tools.c")}, "preexec_fn": limit_stack}


@pytest.fixture
def run(lab, version, setup, options):
    def run_check(*arguments, wrapper=()):
        python = python_with_tools(version)
        modules = [compiled(PROGRAMS / it, version).parent for it in ["unwinders.cpp", "hooks.c"]]
        path = ":".join(map(str, [PROGRAMS, *modules]))
        env = {**setup.env, **options["env"], "PYTHONPATH": path}
        command = [*wrapper, python, DEPTHS, *arguments]
        return lab.run(*command, env=env, preexec_fn=limit_stack)

    return run_check


def assert_every_caller_is_named(perf, python, depth, options):
    event = ("-e", "cpu-clock", "-F", "599")
    perf.record(DEEP, python, DEPTHS, "work", depth, event=event, **options)
    found = [sample.chain for sample in perf.busy_samples("--max-stack", "4000")]
    expected = ["<module>", "run_named", "work", *["descend"] * depth, "work.<locals>.<lambda>"]
    assert_nearly_all([chain == [*expected, "leaf"] for chain in found], True, at_least=15)


@both_kinds_of_version
def test_work_400_calls_deep_has_its_name_and_every_caller(perf, python, options):
    assert_every_caller_is_named(perf, python, 400, options)


@both_kinds_of_version
def test_more_stack_gives_names_3000_calls_deep(perf, python, options):
    options["env"]["PERFTRAMP_STACK_KB"] = "8192"
    options["preexec_fn"] = lambda: resource.setrlimit(resource.RLIMIT_STACK, (64 << 20, 64 << 20))
    assert_every_caller_is_named(perf, python, 3000, options)


def test_frame_pointers_show_the_marker(perf, options):
    python = python_with_wheel("frame-pointers")
    perf.record(FRAME_POINTERS, python, DEPTHS, "work_in_tiny_thread", **options)
    found = [sample.chain[-2:] for sample in perf.busy_samples()]
    assert_nearly_all(found, ["descend", TOO_DEEP])


@both_kinds_of_version
@pytest.mark.parametrize(
    "setup, arguments, marker, remedy",
    [
        (MAP, ["work", 3500], TOO_DEEP, "PERFTRAMP_STACK_KB"),
        (Setup("deep", settings=DEEP.settings), ["work", 3500], TOO_DEEP, "ulimit -s"),
        (MAP, ["work_on_another_stack"], "<calls on a foreign stack>", "native code"),
    ],
)
def test_calls_that_cannot_be_named_are_marked_and_warned_of(
    lab, perf, python, options, setup, arguments, marker, remedy
):
    perf.record(setup, python, DEPTHS, *arguments, **options)
    assert_nearly_all([sample.chain[-1:] for sample in perf.busy_samples()], [marker])

    done, stacks = Command(lab).report(perf.data, "--python-only")
    assert sum(count for stack, count in stacks.items() if marker in stack[-1]) >= 50
    assert re.search(f"{marker}.*{remedy}", warnings(done))


@pytest.mark.parametrize("version", ["3.11"])
@pytest.mark.parametrize("depth, loses_names", [(20, False), (100, True)])
def test_report_says_when_other_threads_have_lost_names(
    lab, perf, python, options, depth, loses_names
):
    perf.record(DEEP, python, DEPTHS, "work_beside_a_waiting_thread", depth, **options)
    assert any(sample.chain[-1:] == ["leaf"] for sample in perf.busy_samples()) != loses_names
    done, _ = Command(lab).report(perf.data)
    assert ("other threads" in warnings(done)) == loses_names


@both_kinds_of_version
@both_kinds_of_trampoline
def test_greenlets_that_start_in_deep_calls_can_be_switched_to(run):
    assert run("greenlets_imported_late").result == [[0], [1, 0], [2, 1, 0], [3, 2, 1]]


@pytest.mark.parametrize("version", by_default("3.9", "3.11", "3.14"))
@both_kinds_of_trampoline
@pytest.mark.parametrize("stack", [8 << 20, 256 << 20])
def test_a_library_that_notes_the_stack_pointer_runs_5000_calls_deep(
    lab, python, version, setup, stack, options
):
    # Before 3.11, these calls take about 2.5 MB of the stack even without perftramp.
    allowed_bytes = 600 << 10 if version in INLINES_CALLS else 4 << 20
    command = [python, DEPTHS, "depths_that_overflow", library("noted_stack.c"), allowed_bytes]

    def set_stack_limit():
        resource.setrlimit(resource.RLIMIT_STACK, (stack, stack))

    for env in options["env"], {**options["env"], **setup.env}:
        assert lab.run(*command, env=env, preexec_fn=set_stack_limit).result == []


@pytest.mark.parametrize("version", ["3.11"])
@pytest.mark.parametrize("setup", [MAP])
class TestNativeCode:
    def test_that_holds_the_loaders_lock_does_not_hold_up_deep_calls(self, run):
        assert run("descend_while_a_library_loads", library("slow_constructor.c")).result == 0

    def test_that_shrinks_the_main_stack_leaves_room_for_deep_calls(self, run):
        java = shutil.which("java")
        need(java, "a Java runtime")
        jvm = Path(java).resolve().parents[1] / "lib/server/libjvm.so"
        assert run("descend_after_starting_a_jvm", jvm).result == 0

    def test_has_most_of_the_room_that_it_would_have_had(self, run):
        run("use_room")


@pytest.mark.parametrize("version", ["3.9"])
@pytest.mark.parametrize("setup", [MIXED])
def test_passing_frames_to_another_hook_takes_little_stack(run):
    """The trampoline takes 16 bytes, and the function that calls the other hook takes the rest."""
    assert 16 < run("bytes_added_behind_another_hook").result <= 96


@pytest.mark.parametrize("version", ["3.11"])
@both_kinds_of_trampoline
def test_deep_calls_fit_a_stack_limit_that_the_program_has_lowered(run):
    assert run("descend_after_lowering_the_limit").result == 0


@both_kinds_of_version
@both_kinds_of_trampoline
def test_forks_and_unwinders_cross_unnamed_calls(run):
    assert run("fork").result == 7
    assert run("exception").result == [42, 1]
    assert run("thread_exit").result == 1


@pytest.mark.parametrize("version", ["3.11"])
@pytest.mark.parametrize("setup", [MAP])
def test_backtraces_and_gdb_cross_unnamed_calls(run):
    assert run("backtraces").result == 0
    gdb = ["gdb", "-nx", "-batch", "-iex", "set auto-load off", "-ex", "run", "-ex", "bt", "--args"]
    backtrace = run("stop", wrapper=gdb).out
    assert f"py::{TOO_DEEP}" in backtrace and "start_thread" in backtrace
