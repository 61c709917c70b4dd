"""By default, `record` reads the Python frames of each sample's instant, and changes nothing."""

import json
import os
import re
from collections import Counter

import pytest
from support.clocks import clock_comparison
from support.command import in_mount_namespace, warnings
from support.compiler import compiled
from support.formats import functions, read_folded, weight_under
from support.install import python_with_wheel
from support.machine import PROGRAMS, need, provisioned
from support.matrix import INTERPRETERS, OWN_PYTHON, ROWS, VERSIONS, by_default
from support.sources import SOURCES, command_for, record

pytestmark = pytest.mark.parametrize("source", SOURCES)
INFERRED = "[inferred callers]"
BUILDS = ["2.7", "2.7-debian", *INTERPRETERS, "tail-calls", "debug"]
LONG = [name for (kind, name), row in ROWS.items() if kind == "python" and row.is_long]
EVERY_BUILD = by_default(*[it for it in BUILDS if it not in LONG], among=BUILDS)


def unhooked(version, *arguments):
    """Nothing is installed in this interpreter."""
    return [provisioned(f"python/{version}"), PROGRAMS / "unhooked.py", *arguments]


def exact(stacks):
    """The stacks whose thread was held. A busy machine's scheduler lets some threads run on."""
    held = Counter({stack: count for stack, count in stacks.items() if INFERRED not in stack})
    with clock_comparison():
        assert held.total() >= 0.7 * stacks.total()
    return held


def line_of(label):
    return int(re.search(r":(\d+)\)$", label)[1])


@pytest.mark.parametrize("name", EVERY_BUILD)
@pytest.mark.compares_clocks
def test_a_stack_has_the_callers_and_lines_of_a_traceback(lab, source, name):
    done, stacks = record(lab, source, unhooked(name, "chain"), "--lines", "--python-only")

    inner = ["Order.__init__", "orders.<locals>.<lambda>", "orders"]
    expected = ["<module>", "chain", *[f"chain.<locals>.{it}" for it in reversed(inner)], "spin"]
    in_spin = Counter({it: count for it, count in exact(stacks).items() if "spin (" in it[-1]})
    assert in_spin.total() > 100 and warnings(done) == ""
    for stack in in_spin:
        assert functions(stack) == expected
        assert [line_of(label) for label in stack[:-2]] == done.result


@pytest.mark.parametrize("name", ["2.7", "3.9", "3.11", "3.13", "3.14t", "tail-calls"])
@pytest.mark.compares_clocks
def test_a_native_caller_stands_between_the_right_python_functions(lab, source, name):
    _, stacks = record(lab, source, unhooked(name, "chain"))

    in_spin = [functions(it) for it in exact(stacks) if "spin" in functions(it)]
    assert in_spin
    for names in in_spin:
        start = names.index("chain.<locals>.orders")
        end = names.index("chain.<locals>.orders.<locals>.<lambda>")
        assert any("sort" in it for it in names[start:end]), names
        assert not any("sort" in it for it in names[:start] + names[end:]), names


@pytest.mark.parametrize("name", by_default("3.9", "3.11", "3.13", "3.15", among=VERSIONS[1:]))
@pytest.mark.compares_clocks
def test_loops_calls_and_awaits_get_their_true_shares(lab, source, name):
    program = [provisioned(f"python/{name}"), PROGRAMS / "three_kinds.py", 60]
    done, stacks = record(lab, source, program, "--python-only")

    kinds = ["plain_loop", "many_calls", "many_awaits"]
    found = [weight_under(stacks, kind) for kind in kinds]
    with clock_comparison():
        measured = [float(share) for share in done.out.split()[:3]]
        assert [100 * it / sum(found) for it in found] == pytest.approx(measured, abs=2)


@pytest.mark.parametrize("name", ["2.7", "3.9", "3.11", "3.14"])
@pytest.mark.parametrize("changes", ["lines", "names"])
@pytest.mark.parametrize("turns, count", [(1, 500_000), (100, 5_000)], ids=["long", "short"])
@pytest.mark.compares_clocks
def test_a_frame_never_gets_the_name_or_line_of_earlier_code(
    lab, source, name, changes, turns, count
):
    program = unhooked(name, "replaced", changes, turns, count)
    _, stacks = record(lab, source, program, "--lines", "--python-only")

    seen = set()
    for stack in exact(stacks):
        if len(stack) > 3 and (callee := re.match(r"callee_(\d+) ", stack[3])):
            number = int(callee[1])
            own = f"work_{number} (<made-{number}>" if changes == "names" else "work (<made>"
            assert stack[2] == f"{own}:{number + 3})"
            seen.add(number)
    assert len(seen) >= 10


@pytest.mark.compares_clocks
def test_a_loop_with_a_round_period_does_not_stay_in_step_with_the_samples(lab, source):
    _, stacks = record(lab, source, unhooked(OWN_PYTHON, "in_step"), "--python-only")

    first, second = weight_under(stacks, "first_half"), weight_under(stacks, "second_half")
    with clock_comparison():
        assert 100 * first / (first + second) == pytest.approx(50, abs=7)


@pytest.mark.compares_clocks
def test_threads_too_short_for_a_sample_leave_the_other_shares_true(lab, source):
    output = lab.folder / "out.txt"
    done, stacks = record(lab, source, unhooked(OWN_PYTHON, "short_threads"), "-o", output)

    assert weight_under(stacks, "[not sampled]") > 0 and "[not sampled]" in warnings(done)
    in_threads = weight_under(stacks, "[not sampled]") + weight_under(stacks, "Thread.run")
    with clock_comparison():
        # An ordinary user's profile lacks the time in which the kernel starts those threads.
        limit = 5 if source == "ebpf" else 12
        assert 100 * in_threads / stacks.total() == pytest.approx(100 - done.result, abs=limit)


@pytest.mark.parametrize("name", ["2.7", OWN_PYTHON, "3.14t"])
@pytest.mark.compares_clocks
def test_each_of_many_threads_gets_its_own_frames(lab, source, name):
    output = lab.folder / "out.speedscope.json"
    record(lab, source, unhooked(name, "many_threads"), "--python-only", "-o", output)

    file = json.loads(output.read_text())
    labels = [frame["name"] for frame in file["shared"]["frames"]]
    checked = 0
    for thread in file["profiles"]:
        if worker := re.search(r"worker-(\d+)", thread["name"]):
            found = {labels[index] for stack in thread["samples"] for index in stack}
            own = {it for it in functions(found) if it.startswith("own_")}
            assert own <= {f"own_{worker[1]}"}
            checked += len(own)
    assert checked >= 4


@pytest.mark.parametrize("rate", [965, 99])
@pytest.mark.compares_clocks
def test_short_lived_children_of_any_version_have_frames_from_the_start(lab, source, rate):
    others = [provisioned(f"python/{name}") for name in ["2.7", "3.9", "3.14", OWN_PYTHON]]
    program = unhooked("3.12", "children", *others)
    _, stacks = record(lab, source, program, "--all-frames", "--rate", rate)

    def is_bytecode(stack):
        return any("PyEval_EvalFrame" in label for label in stack)

    def is_named(stack):
        # Versions have a function on different lines, which its label then gives.
        return any(re.search(r"(\.py|\(<(string|frozen .*)>)(:\d+)?\)$", label) for label in stack)

    named = sum(count for it, count in stacks.items() if is_bytecode(it) and is_named(it))
    unnamed = sum(count for it, count in stacks.items() if is_bytecode(it) and not is_named(it))
    assert rate == 99 or (weight_under(stacks, "in_child") and weight_under(stacks, "in_other"))
    with clock_comparison():
        assert unnamed <= max(1, 0.05 * named)
        # A reader that is paused can find that a module's code has been freed.
        assert not any("[unknown] ([unknown])" in it for it in stacks if is_bytecode(it))


def test_a_child_that_runs_the_same_executable_has_frames(lab, source):
    _, stacks = record(lab, source, unhooked(OWN_PYTHON, "relaunched"), "--python-only")

    assert weight_under(stacks, "in_relaunched") > 8 * 50 * 0.8


@pytest.mark.compares_clocks
def test_frames_are_exact_in_a_time_namespace(lab, source):
    need(os.geteuid() == 0, "root, for a time namespace")
    shifted = ["unshare", "--time", "--fork", "--monotonic", "1000"]
    _, stacks = record(lab, source, unhooked(OWN_PYTHON, "chain"), around=shifted)

    assert weight_under(exact(stacks), "spin") > 100


@pytest.mark.parametrize("name", ["3.12", "3.13", "3.14", "3.14t"])
@pytest.mark.compares_clocks
def test_code_in_a_sub_interpreter_has_the_callers_in_the_main_one(lab, source, name):
    inner = "def inner():\n    for _ in range(10_000_000): pass\ninner()"
    module = "_xxsubinterpreters" if name == "3.12" else "_interpreters"
    code = f"import {module} as it\ndef outer(): it.run_string(it.create(), {inner!r})\nouter()"
    _, stacks = record(lab, source, [provisioned(f"python/{name}"), "-c", code], "--python-only")

    found = {tuple(functions(it)) for it in exact(stacks) if "inner" in functions(it)}
    assert found == {("<module>", "outer", "<module>", "inner")}


@pytest.mark.parametrize("name", [OWN_PYTHON, "3.14"])
def test_the_program_is_as_it_is_without_a_profiler(lab, source, name):
    program = unhooked(name, "untouched")
    alone = lab.run(*program).result
    done, _ = record(lab, source, program)

    assert done.result == alone and alone[0] == [] and alone[2] is True
    assert not list(lab.files.iterdir())


@pytest.mark.parametrize("name", ["3.9", "3.13"])
@pytest.mark.compares_clocks
def test_a_deep_stack_is_whole_up_to_a_limit_that_is_warned_of(lab, source, name):
    done, stacks = record(lab, source, unhooked(name, "deep", 2000), "--python-only")
    (stack,) = {it for it in exact(stacks) if "spin" in functions(it)}
    assert functions(stack) == ["<module>", "deep", *["descend"] * 2001, "spin"]
    assert warnings(done) == ""

    done, stacks = record(lab, source, unhooked(name, "deep", 3000))
    assert {it[0] for it in stacks if "spin" in functions(it)} == {"[missing callers]"}
    assert "more than 2048 Python frames" in warnings(done)


@pytest.mark.parametrize("name", ["3.14", "3.15"])
@pytest.mark.compares_clocks
def test_the_jits_code_stands_under_its_python_function(lab, source, name):
    done, stacks = record(lab, source, unhooked(name, "compiled"), env={"PYTHON_JIT": "1"})

    assert weight_under(stacks, "<module>", "compiled", "hot") > 0.8 * stacks.total()
    assert warnings(done) == ""


def test_a_file_that_has_changed_gives_no_wrong_class_name(lab, source):
    (lab.folder / "edited.py").write_text("class Old:\n    def run(self, work): work(3000000)\n")
    _, stacks = record(lab, source, unhooked("3.9", "edited"), "--python-only")

    assert weight_under(stacks, "run", "spin") > 0 and weight_under(stacks, "New.run") == 0


@pytest.mark.compares_clocks
def test_a_burst_of_faults_is_not_charged_to_the_wait_that_follows(lab, source):
    _, stacks = record(lab, source, unhooked(OWN_PYTHON, "faulting"), "-e", "page-faults")

    with clock_comparison():
        assert weight_under(stacks, "rest") < 0.03 * weight_under(stacks, "allocate")


def test_the_files_of_a_program_that_has_the_variable_are_all_removed(lab, source):
    done, _ = record(
        lab,
        source,
        [python_with_wheel(OWN_PYTHON), *unhooked(OWN_PYTHON, "chain")[1:]],
        env={"PYTHONPERFSUPPORT": 1},
    )

    assert not list(lab.files.iterdir()) and "calls are overstated" in done.err


def test_a_native_thread_without_unwind_rules_gets_the_remedy_for_that(lab, source):
    flags = ["-fomit-frame-pointer", "-fno-asynchronous-unwind-tables", "-g0"]
    library = compiled(PROGRAMS / "without_rules.c", OWN_PYTHON, *flags)
    code = f"import ctypes; ctypes.CDLL({str(library)!r}).start()"
    done, _ = record(lab, source, [provisioned(f"python/{OWN_PYTHON}"), "-c", code])

    assert re.search(r"code in \S*without_rules.so\S* has no usable unwind rules", warnings(done))
    assert "--call-graph" not in warnings(done)


def test_a_cpu_that_the_system_does_not_list_is_sampled_too(lab, source):
    first, *_, last = [0, *sorted(os.sched_getaffinity(0))]
    need(first != last, "two CPUs")
    (lab.folder / "online").write_text("0\n")
    hide = in_mount_namespace("mount --bind online /sys/devices/system/cpu/online")
    program = ["taskset", "-c", last, *unhooked(OWN_PYTHON, "chain")]
    _, stacks = record(lab, source, program, around=hide)

    assert weight_under(stacks, "spin") > 100


def test_a_thread_that_cannot_be_preempted_is_marked_unless_the_kernel_has_read_it(lab, source):
    need(os.geteuid() == 0, "root, for a real-time thread")
    without_privileges = command_for("preempting")[:3]
    target = lab.start("chrt", "--fifo", 2, *without_privileges, *unhooked(OWN_PYTHON, "served"))
    assert target.read_line() == "ready"
    output = lab.folder / "out.folded"
    recorder = lab.start(*command_for(source), "record", "-o", output, "-p", target.pid)
    while "recording process" not in recorder.read_line(recorder.stderr):
        pass
    target.write_line()
    target.finish()
    done = recorder.finish()

    stacks = read_folded(output)
    inferred = weight_under(stacks, INFERRED)
    if source == "ebpf":
        assert inferred == 0 and weight_under(stacks, "served", "spin") > 100
    else:
        assert inferred > 0.9 * weight_under(stacks, "served") > 0
        assert f"the frames outside {INFERRED} are not certain" in done.err
