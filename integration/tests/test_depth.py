"""Deep calls run on an extra stack and are named, or else are marked and warned of."""

import re
import resource
import shutil
import signal
from pathlib import Path

import pytest
from support.command import Command, warnings
from support.install import PROGRAMS, compiled, need, python_with_wheel, run_tool
from support.lab import DEEP, FRAME_POINTERS, MAP
from support.matrix import INLINES_CALLS, by_default
from support.perf import Perf, assert_nearly_all

DEPTHS = PROGRAMS / "depths.py"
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
    def run_check(*arguments, wrapper=(), status=0):
        python = python_with_wheel(version, "coverage", "debugpy", "gevent")
        modules = [compiled(PROGRAMS / it, version).parent for it in ["unwinders.cpp", "hooks.c"]]
        path = ":".join(map(str, [PROGRAMS, *modules]))
        env = {**setup.env, **options["env"], "PYTHONPATH": path}
        command = [*wrapper, python, DEPTHS, *arguments]
        return lab.run(*command, env=env, status=status, preexec_fn=limit_stack)

    return run_check


@both_kinds_of_version
def test_work_3000_calls_deep_has_its_name_and_every_caller(perf, python, options):
    event = ("-e", "cpu-clock", "-F", "299")
    perf.record(DEEP, python, DEPTHS, "work", 3000, event=event, **options)
    found = [it.chain for it in perf.busy_samples("--max-stack", "4000")]
    expected = ["<module>", "run_named", "work", *["descend"] * 3000, "work.<locals>.<lambda>"]
    assert_nearly_all([it == [*expected, "leaf"] for it in found], True, at_least=15)


def test_frame_pointers_lead_from_the_extra_stack_to_the_threads_own(perf, options):
    python = python_with_wheel("frame-pointers")
    perf.record(FRAME_POINTERS, python, DEPTHS, "work_in_tiny_thread", **options)
    assert_nearly_all(
        [it.chain[-22:] for it in perf.busy_samples()], ["Thread.run", *["descend"] * 20, "leaf"]
    )


def test_frame_pointers_show_the_marker(perf, options):
    python, checker = python_with_wheel("frame-pointers"), library("stack_checker.c")
    perf.record(FRAME_POINTERS, python, DEPTHS, "work_in_tiny_thread", checker, **options)
    found = [it.chain[-2:] for it in perf.busy_samples()]
    assert_nearly_all(found, ["descend", "<calls with no extra stack>"])


@pytest.mark.parametrize("version", ["3.11", pytest.param("debian", marks=pytest.mark.long)])
@both_kinds_of_trampoline
def test_other_threads_keep_their_names_while_one_waits_deep_in_a_small_stack(
    perf, python, setup, options
):
    perf.record(setup, python, DEPTHS, "work_beside_a_waiting_thread", **options)
    expected = ["<module>", "run_named", "work_beside_a_waiting_thread", "leaf"]
    assert_nearly_all([it.chain for it in perf.busy_samples()], expected)


@both_kinds_of_version
@pytest.mark.parametrize(
    "mode, arguments, marker, cause",
    [
        ("mixed", ["work", 3500, "greenlet"], "<calls with no extra stack>", "greenlet"),
        ("deep", ["work", 3500, "memory"], "<calls with no memory for stack>", "ulimit -v"),
        ("deep", ["work_past_the_extra_stack"], "<calls past the extra stack>", "stack_size"),
        ("mixed", ["work_on_another_stack"], "<calls on a foreign stack>", "native code"),
    ],
)
def test_calls_that_cannot_be_named_are_marked_and_warned_of(
    lab, version, options, mode, arguments, marker, cause
):
    command = [python_with_wheel(version, "coverage", "debugpy", "gevent"), DEPTHS, *arguments]
    done, stacks = Command(lab).record(
        command, f"--mode={mode}", "--python-only", "-F", "299", **options
    )
    # The leaf works for 0.08 s.
    marked = sum(count for stack, count in stacks.items() if marker in stack[-1])
    assert bool(re.search(f"{marker}.*{cause}", warnings(done))) == (marked > 0)
    # Where calls are not inlined, `record` can read the real frames from the interpreter instead.
    read = {stack: count for stack, count in stacks.items() if "leaf (" in stack[-1]}
    assert all("<lambda>" in str(stack[-3:]) for stack in read)
    assert marked + sum(read.values()) >= 20 and not (read and version in INLINES_CALLS)


def test_report_says_when_other_threads_have_lost_names(lab, options):
    python, perf = python_with_wheel("3.11", "coverage", "debugpy", "gevent"), Perf(lab)
    perf.record(DEEP, python, DEPTHS, "work_beside_a_waiting_thread", "greenlet", **options)
    done, _ = Command(lab).report(perf.data)
    assert "other threads" in warnings(done)


@both_kinds_of_version
@both_kinds_of_trampoline
def test_greenlet_works_when_it_is_first_imported_on_the_extra_stack(run):
    assert run("greenlets_imported_late").result == [[0], [1, 0], [2, 1, 0], [3, 2, 1]]


@pytest.mark.parametrize("version", ["3.11"])
@pytest.mark.parametrize("setup", [MAP])
class TestNativeCode:
    def test_that_checks_the_stack_pointer_runs_on_the_threads_own_stack(self, run):
        checker = library("stack_checker.c")
        assert run("call_library", checker, "is_on_the_threads_stack").result == 1

    def test_that_needs_an_executable_stack_gets_one(self, run):
        nested = library("nested_function.c", "-Wl,-z,execstack")
        assert run("call_library", nested, "add_one").result == 1

    def test_whose_headers_cannot_be_found_runs_on_the_threads_own_stack(self, run, lab):
        nested, source = lab.folder / "prelinked.so", PROGRAMS / "nested_function.c"
        flags = ["-shared", "-fPIC", "-Wl,-z,execstack", "-Wl,-Ttext-segment=0x10000000"]
        run_tool(["gcc", *flags, source, "-o", nested])
        assert run("call_library", nested, "add_one").result == 1

    def test_that_holds_the_loaders_lock_does_not_hold_up_deep_calls(self, run):
        assert run("descend_while_a_library_loads", library("slow_constructor.c")).result is True

    def test_that_shrinks_the_main_stack_leaves_room_for_deep_calls(self, run):
        java = shutil.which("java")
        need(java, "a Java runtime")
        jvm = Path(java).resolve().parents[1] / "lib/server/libjvm.so"
        assert run("descend_after_starting_a_jvm", jvm).result == 0

    def test_has_the_room_that_it_would_have_had(self, run):
        run("use_room")

    def test_that_overflows_the_extra_stack_meets_a_guard(self, run):
        run("overflow", status=-signal.SIGSEGV)


@pytest.mark.parametrize("version", ["3.9"])
@pytest.mark.parametrize("setup", [MAP])
def test_passing_frames_to_another_hook_takes_little_stack(run):
    """The trampoline takes 16 bytes, and the function that calls the other hook takes the rest."""
    assert 16 < run("bytes_added_behind_another_hook").result <= 96


@pytest.mark.parametrize("version", ["3.11"])
@both_kinds_of_trampoline
def test_deep_calls_fit_a_stack_limit_that_the_program_has_lowered(run):
    assert run("descend_after_lowering_the_limit").result == 0


@pytest.mark.parametrize("version", ["3.11"])
@pytest.mark.parametrize("setup", [MAP])
def test_the_extra_stacks_memory_is_given_back(run):
    resident, mapped = run("growth").result
    # The recursion has used over 16 MB of stack, and leaves some of the heap in use.
    assert resident < 4096 and mapped < 1024


@pytest.mark.parametrize("version", ["3.9"])
@pytest.mark.parametrize("setup", [MAP])
def test_a_call_at_the_boundary_maps_no_memory(run):
    """3.11 cannot show this, because it maps memory for its own frames at certain depths."""
    assert run("faults_at_the_boundary").result < 50


@both_kinds_of_version
@both_kinds_of_trampoline
def test_forks_and_unwinders_cross_the_extra_stack(run):
    assert run("fork").result == 7
    assert run("exception").result == [42, 1]
    assert run("thread_exit").result == 1


@pytest.mark.parametrize("version", ["3.11"])
@pytest.mark.parametrize("setup", [MAP])
def test_backtraces_and_gdb_cross_the_extra_stack(run):
    assert run("backtraces").result == [[True], 0]
    gdb = ["gdb", "-nx", "-batch", "-iex", "set auto-load off", "-ex", "run", "-ex", "bt", "--args"]
    backtrace = run("stop", wrapper=gdb).out
    assert backtrace.count("py::descend:") == 150 and "start_thread" in backtrace
