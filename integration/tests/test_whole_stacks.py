"""`perftramp record` gives every Python caller, the native frames between them, and true names."""

import json
import re

import pytest
from support.attach import switch
from support.clocks import clock_comparison
from support.command import DEFAULT_RATE, ENDED_THREADS, THROUGH_PERF, Command, perftramp, warnings
from support.compiler import compiled
from support.formats import functions, read_folded, weight_under
from support.install import python_with_wheel
from support.machine import PROGRAMS, run_tool
from support.matrix import INTERPRETERS, by_default
from support.preload import base_python

SHAPES = PROGRAMS / "shapes.py"
INFERRED = "[inferred callers]"
#: The Python frames come from the call tree. The copy of the stack is as large as the default's.
FROM_TREE = [THROUGH_PERF, "--perf-arg=--call-graph=dwarf,32768"]
FROM_MIXED_MODE = [THROUGH_PERF, "--mode=mixed", "--rate=999"]
MOST_OF_300_MS = 0.28 * DEFAULT_RATE

from_memory_and_tree = pytest.mark.parametrize("flags", [[], FROM_TREE], ids=["memory", "tree"])


def python_frames(stack):
    return functions(label for label in stack if re.search(r"\.py(:.+)?\)$", label))


def weight_of_chain(stacks, *chain):
    """The weight of the stacks whose Python frames are exactly `chain`."""
    return sum(weight for stack, weight in stacks.items() if python_frames(stack) == list(chain))


@from_memory_and_tree
@pytest.mark.parametrize("version", by_default("3.6", "debian", "3.15", among=INTERPRETERS))
def test_a_deep_callback_has_both_the_root_and_its_native_caller(lab, version, flags):
    command = Command(lab, version)
    done, stacks = command.record([command.python, SHAPES, "deep_callback"], *flags)
    callers = ["<module>", "deep_callback", *["descend"] * 301, "sort_in_c"]
    assert weight_of_chain(stacks, *callers, "compare", "leaf") > 180
    stack = max(stacks, key=stacks.get)
    between = functions(stack)[len(callers) : -2]
    assert any("sort" in name for name in between) and "ffi_call" in between
    assert warnings(done) == "" and INFERRED not in stack


def large_frames(python, size, earlier_calls):
    library = compiled(PROGRAMS / "large_frame.c", "3.9")
    return [python, PROGRAMS / "large_frames.py", library, size, earlier_calls]


@pytest.mark.parametrize(
    "size, flags",
    [(24_000, []), (500_000, []), (24_000, FROM_TREE)],
    ids=["fits", "larger", "tree"],
)
@pytest.mark.parametrize("earlier_calls", ["returned", "yielded", "switched", "forked"])
def test_a_large_native_frame_stands_under_its_python_callers(command, size, flags, earlier_calls):
    python = python_with_wheel("3.9", "greenlet")
    done, stacks = command.record(large_frames(python, size, earlier_calls), *flags)
    callers = ["<module>", *["descend"] * 51, "main"]
    if earlier_calls == "forked":
        callers = ["Thread._bootstrap", "Thread._bootstrap_inner", "Thread.run"]
    assert weight_of_chain(stacks, *callers, "native") > MOST_OF_300_MS
    assert weight_under(stacks, INFERRED, "spin") == 0
    assert warnings(done) == "" and INFERRED not in done.err


@pytest.mark.parametrize("earlier_calls", ["returned", "yielded"])
def test_a_search_for_trampolines_finds_no_call_that_has_ended(command, earlier_calls):
    """The copy of the stack ends inside the large frame, where those calls have been."""
    program = large_frames(command.python, 24_000, earlier_calls)
    done, stacks = command.record(program, THROUGH_PERF)
    assert weight_under(stacks, "[missing callers]", "spin") > MOST_OF_300_MS
    assert weight_under(stacks, INFERRED, "spin") == 0 and "cut short" in warnings(done)


@from_memory_and_tree
def test_native_code_without_unwind_tables_stands_under_its_python_caller(lab, command, flags):
    gcc = [
        "gcc",
        "-O2",
        "-shared",
        "-fPIC",
        "-fno-asynchronous-unwind-tables",
        "-fomit-frame-pointer",
    ]
    run_tool([*gcc, PROGRAMS / "native_kinds.c", "-o", lab.folder / "bare.so"])
    program = [command.python, PROGRAMS / "call_native.py", "./bare.so", "hidden"]
    done, stacks = command.record(program, *flags)

    # A trampoline beyond such code has to be searched for.
    marker = [INFERRED] if flags else []
    assert weight_under(stacks, "<module>", "caller", *marker, "original_work") > 170
    assert (INFERRED in done.err) == bool(marker)


@pytest.mark.parametrize("flags", [[], FROM_TREE, FROM_MIXED_MODE], ids=["memory", "tree", "mixed"])
def test_a_greenlet_has_only_its_own_callers(command, flags):
    program = [python_with_wheel("3.9", "greenlet"), SHAPES, "greenlets"]
    done, stacks = command.record(program, *flags)
    assert weight_of_chain(stacks, "greenlets.<locals>.in_child", "leaf") > 130
    assert warnings(done) == ""


@pytest.mark.parametrize(
    "flags", [[], ["--lines"], [THROUGH_PERF], [THROUGH_PERF, "--mode=mixed"]], ids=str
)
@pytest.mark.parametrize("version", ["3.6", "3.13"])
@pytest.mark.compares_clocks
def test_functions_of_the_same_name_are_separate_frames(lab, version, flags):
    command = Command(lab, version)
    program = [command.python, SHAPES, "namesakes"]
    _, stacks = command.record(program, "--python-only", "--rate=999", *flags)
    for name in "_", "Box.size", "<lambda>":
        weights = {}
        for stack, weight in stacks.items():
            if functions(stack)[-2:] == [name, "work"]:
                weights[stack[-2]] = weights.get(stack[-2], 0) + weight
        assert len(weights) == 2, name
        with clock_comparison():
            assert sorted(weights.values()) == pytest.approx([50, 150], abs=12), name


@pytest.mark.parametrize("version", INTERPRETERS)
def test_threads_have_their_python_names(lab, version):
    command = Command(lab, version)
    done = command.run(
        "record", "-f", "firefox", "-o", "-", "--", command.python, SHAPES, "named_threads"
    )
    names = {thread["name"] for thread in json.loads(done.out)["threads"]} - {ENDED_THREADS}
    assert names == {"python", "größe 名 and a name of some length", "with a dict"}


@pytest.mark.compares_clocks
def test_cpu_time_that_no_sample_covers_is_shown_and_the_remedy_works(command):
    program = [command.python, SHAPES, "short_threads"]
    done, stacks = command.record(program)
    found = re.search(r"is in \[not sampled\].* 150\d threads.*record with (.*)", warnings(done))
    with clock_comparison():
        assert 0.6 < weight_under(stacks, "[not sampled]") / DEFAULT_RATE < 1.6
    done, stacks = command.record(program, *found[1].split())
    in_threads = weight_under(stacks, "Thread.run", "work")
    with clock_comparison():
        assert in_threads / weight_under(stacks, "work") == pytest.approx(0.75, abs=0.05)
        assert "[not sampled]" not in done.err


def record_running(lab, process, *flags):
    done = lab.run(perftramp(), "record", "-p", process.pid, "-d", 0.4, "-o", "out.folded", *flags)
    assert warnings(done) == ""
    return read_folded(lab.folder / "out.folded")


LONG_CALL = ["one_long_call", "descend", "descend", "descend", "Service.serve"]


@pytest.mark.parametrize("version", INTERPRETERS)
def test_a_function_that_was_running_at_the_attach_is_named(lab, version):
    process = lab.start(base_python(version), SHAPES, "one_long_call")
    process.write_line()
    process.read_line()
    stacks = record_running(lab, process, "--lines")
    assert weight_of_chain(stacks, "<module>", *LONG_CALL) > 0.9 * stacks.total()
    line = SHAPES.read_text().splitlines().index("    descend(2, Service().serve)") + 1
    assert max(stacks, key=stacks.get)[1].endswith(f"shapes.py:{line})")
    assert weight_under(stacks, INFERRED) < 0.05 * stacks.total()


@pytest.mark.parametrize("mode", ["deep", "mixed"])
@pytest.mark.parametrize("version", ["3.9", "3.13"])
def test_a_function_that_started_between_two_attaches_is_named(lab, version, mode):
    process = lab.start(base_python(version), SHAPES, "named_then_long_call")
    process.read_line()
    switch(lab, "attach", process, env={"PERFTRAMP_MODE": mode})
    process.write_line()
    process.read_line()
    switch(lab, "detach", process)
    process.write_line()
    process.read_line()
    stacks = record_running(lab, process, "--mode", mode)
    chain = ["<module>", "named_then_long_call", *LONG_CALL]
    assert weight_of_chain(stacks, *chain) > 0.9 * stacks.total()


@pytest.mark.parametrize("flags", [[], ["--mode=deep"], ["--mode=mixed"]], ids=str)
def test_a_running_function_keeps_its_callers_while_its_callees_come_and_go(lab, flags):
    process = lab.start(base_python("3.12"), SHAPES, "long_call_with_short_calls")
    process.read_line()
    stacks = record_running(lab, process, *flags, "--rate", 999)
    callers = ["<module>", "long_call_with_short_calls"]
    whole = weight_of_chain(stacks, *callers) + weight_of_chain(stacks, *callers, "short_call")
    assert whole > 0.98 * stacks.total()


@from_memory_and_tree
def test_assembly_code_that_moves_the_stack_pointer_stands_under_its_python_caller(lab, flags):
    command = Command(lab, "3.11")
    done, stacks = command.record([command.python, SHAPES, "digests"], *flags)
    assert weight_under(stacks, "<module>", "digests") > MOST_OF_300_MS and warnings(done) == ""


def test_the_caller_of_a_large_native_frame_has_its_line(command):
    _, stacks = command.record(large_frames(command.python, 500_000, "returned"), "--lines")
    in_spin = [stack for stack in stacks if "spin" in functions(stack)]
    labels = {label for stack in in_spin for label in stack if label.startswith("native (")}
    source = (PROGRAMS / "large_frames.py").read_text().splitlines()
    line = source.index("def native() -> None:") + 2
    assert labels == {f"native (programs/large_frames.py:{line})"}
