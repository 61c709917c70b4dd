"""Flat mode shows Python names without a call graph. Tests that take `setup` run in it too."""

import os
import re
import signal
from collections import Counter

import pytest
from support.clocks import clock_comparison
from support.files import evaluator_copies, names_in_images, qualnames
from support.formats import functions
from support.install import python_with_wheel
from support.lab import FLAT, JITDUMP, PLAIN, wait_until
from support.machine import PROGRAMS, run_tool
from support.matrix import INTERPRETERS, PERF_BUILDS, by_default
from support.perf import BUSY_THREAD, Perf

PROGRAM = PROGRAMS / "flat.py"
HIGH_RATE = ("-e", "cpu-clock", "-F", "9999")
#: These vary in being shared, position-independent and stripped, and in having split-off cold
#: code or a function for each opcode.
PYTHON_BUILDS = [*INTERPRETERS, "frame-pointers", "tail-calls"]
#: How the interpreter's own symbols for running bytecode start.
EVALUATOR = ("_PyEval_EvalFrameDefault", "_TAIL_CALL_")
#: The template's home lies below this address, and no other code does.
END_OF_HOME = 4 << 20


def evaluator_samples(perf):
    """Return (thread name, function name) for each sample in the evaluator or a copy of it."""
    lines = perf.read("script", "-F", "comm,ip,sym").splitlines()
    samples = []
    for line in lines:
        thread, address, symbol = re.fullmatch(r"\s*(.*?) +([0-9a-f]{4,}) (.*)", line).groups()
        if symbol.startswith("py::"):
            samples.append((thread, qualnames([symbol])[0]))
        elif symbol.startswith(EVALUATOR) or int(address, 16) < END_OF_HOME:
            samples.append((thread, "unnamed"))
    return samples


def assert_named(names, expected):
    assert len(names) > 100 and names.count(expected) >= 0.9 * len(names), Counter(names)


@pytest.mark.parametrize(
    "version", by_default("3.6", "debian", "3.13", "tail-calls", among=PYTHON_BUILDS)
)
@pytest.mark.compares_clocks
def test_samples_are_proportional_to_each_functions_cpu_time(perf, python, record_property):
    """The work is in the ratio 1:3:6, but the time need not be: in some processes, the processor
    runs one function much more slowly throughout."""
    done = perf.record(PLAIN, python, PROGRAM, "ratio", 2, event=HIGH_RATE)
    assert done.warnings == []
    samples = [(thread, name) for thread, name in evaluator_samples(perf) if thread in done.result]
    # Time in the C functions that the evaluator calls has no Python name in flat mode.
    everywhere = Counter(perf.read("script", "-F", "comm").split())
    in_evaluator = Counter(thread for thread, _ in samples)
    seconds = {it: used * in_evaluator[it] / everywhere[it] for it, used in done.result.items()}
    expected = {name: used / sum(seconds.values()) for name, used in seconds.items()}
    right = Counter(name for thread, name in samples if thread == name)
    shares = {name: count / right.total() for name, count in right.items()}
    record_property("share", right.total() / len(samples))
    record_property("shares", shares)
    record_property("expected", expected)
    assert right.total() >= 0.98 * len(samples)
    with clock_comparison():
        assert len(samples) > 2000
        assert shares == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize("build", PERF_BUILDS)
@pytest.mark.parametrize("version", ["3.8", "debian"])
@pytest.mark.parametrize("image", ["1", "0"])
def test_perf_report_lists_the_busy_function_first(lab, build, python, image):
    perf = Perf(lab, build)
    perf.record(PLAIN, python, PROGRAM, "once", env={"PERFTRAMP_IMAGE": image}, event=HIGH_RATE)
    report = perf.read("report", "--stdio", "-q", "--comms", BUSY_THREAD, "--sort", "symbol")
    assert "py::called_once:<string>" in report.splitlines()[0]


@pytest.mark.parametrize(
    "version", by_default("3.6", "debian", "3.15", "tail-calls", among=PYTHON_BUILDS)
)
def test_samples_of_a_warm_django_loop_have_function_names(lab, perf, version, record_property):
    """This also shows that the jumps of a real evaluator keep a call in its copy."""
    python = python_with_wheel(version, "django", "numpy")
    program = lab.start(python, PROGRAMS / "django_loop.py", 1.5, env=FLAT.env)
    pid = program.read_line()
    program.write_line()
    program.read_line()
    with perf.attached(PLAIN, pid, event=HIGH_RATE):
        program.write_line("again")
        program.read_line()
    names = [name for _, name in evaluator_samples(perf)]
    # Trampolines have names in any mode. A perf that attaches finds the copies in the map instead.
    in_trampolines = perf.read("script", "-F", "ip,dso").count("/perftramp-")
    share = 1 - names.count("unnamed") / (len(names) - in_trampolines)
    record_property("share", share)
    record_property("copies", len(evaluator_copies(pid)))
    assert len(names) > 1000 and share >= 0.98 and "Variable._resolve_lookup" in names
    assert program.finish().warnings == []


def record_later(lab, perf, python, condition, setup=PLAIN):
    """Record a process that has been running in flat mode, until it has used 0.3 s of CPU time."""
    program = lab.start(python, PROGRAM, "forever", condition)
    pid = int(program.read_line())
    lab.pids.add(pid)
    with perf.attached(setup, pid, event=HIGH_RATE):
        end = cpu_seconds(pid) + 0.3
        wait_until(lambda: cpu_seconds(pid) > end, "CPU time")


def cpu_seconds(pid):
    with open(f"/proc/{pid}/schedstat") as file:
        return int(file.read().split()[0]) / 1e9


@pytest.mark.parametrize("build", [*PERF_BUILDS, "old-libunwind"])
@pytest.mark.parametrize("version", ["3.9"])
def test_each_perf_finds_the_names_when_it_attaches_later(lab, build, python):
    perf = Perf(lab, build)
    record_later(lab, perf, python, "plain")
    assert_named([name for _, name in evaluator_samples(perf)], "spinning")


@pytest.mark.parametrize("version", ["3.9", "debian"])
@pytest.mark.parametrize(
    "condition",
    ["forked", "deny_write_execute", "deny_write_execute_later", "limited_address_space"],
)
def test_a_restricted_or_forked_process_has_names_when_perf_attaches(lab, perf, python, condition):
    record_later(lab, perf, python, condition)
    assert_named([name for _, name in evaluator_samples(perf)], "spinning")


@pytest.mark.parametrize("version", ["3.9", "tail-calls"])
@pytest.mark.parametrize("condition", ["plain", "forked", "limited_address_space"])
def test_report_unwinds_the_copies_of_a_later_recording(lab, perf, command, python, condition):
    record_later(lab, perf, python, condition, FLAT)
    _, stacks = command.report(perf.data, "--python-only")
    innermost = [functions(stack)[-2:] for stack in stacks.elements()]
    assert innermost.count(["spin", "spinning"]) >= 0.5 * len(innermost) > 100
    assert all(chain[-1] in ("spin", "spinning") for chain in set(map(tuple, innermost)) if chain)


@pytest.mark.parametrize("version", ["3.9", "3.14", "tail-calls"])
def test_copies_share_their_pages_and_stay_within_the_budget(lab, python):
    done = lab.run(python, PROGRAM, "memory", 1000, env={"PERFTRAMP_FLAT_MB": "24"})
    added = done.result
    assert added["flat_mb"] == 24 and len(done.warnings) == 1
    assert 20 << 10 < added["VmRSS"] <= 24 << 10
    assert added["Pss"] < 4 << 10
    # The program may lower its limit on address space at any time.
    assert added["VmSize"] < 128 << 10


@pytest.mark.parametrize("version", by_default("3.6", "debian", among=INTERPRETERS))
def test_imports_leave_enough_budget_for_one_long_call(perf, version, record_property):
    python = python_with_wheel(version, "django", "numpy")
    imports = ["django.test", "django.contrib.admin", "numpy"]
    done = perf.record(PLAIN, python, PROGRAM, "once", *imports, event=HIGH_RATE)
    assert_named(
        [name for thread, name in evaluator_samples(perf) if thread == BUSY_THREAD], "called_once"
    )
    record_property("megabytes", done.result["flat_mb"])
    # Every version makes about 350 copies, but free-threaded 3.14's evaluator is the largest.
    assert done.result["copies"] < 420 and done.warnings == []
    assert done.result["flat_mb"] <= (43 if version in ("3.14t", "3.14.0t") else 128 // 3)


def test_loops_and_hot_code_get_copies_and_other_code_does_not(lab, python):
    done = lab.run(python, PROGRAM, "kinds", env=FLAT.env)
    names = qualnames(name for _, _, name in evaluator_copies(done.pid))
    found = {name for name in names if name.startswith("with_") or name == "often"}
    assert found == {"with_for", "with_while", "with_continue", "with_far_loop", "often"}


@pytest.mark.parametrize("build", PERF_BUILDS)
@pytest.mark.parametrize("version", ["3.7", "debian"])
def test_perf_top_shows_a_warm_process(lab, build, python):
    perf = Perf(lab, build)
    program = lab.start(python, PROGRAM, "forever")
    program.read_line()
    command = ["top", "--stdio", "-e", "cpu-clock", "-d", 1, "-E", 5, "-p", program.pid]
    top = lab.start(perf.program, *command, env={"COLUMNS": 200, "LINES": 20})
    assert any("py::spinning:<string>" in top.read_line() for _ in range(100))
    top.send_signal(signal.SIGTERM)


@pytest.mark.parametrize("version", ["3.10", "debian"])
def test_a_child_has_copies_of_its_own(lab, perf, python):
    done = perf.record(PLAIN, python, PROGRAM, "in_child", event=HIGH_RATE)
    assert_named(
        [name for thread, name in evaluator_samples(perf) if thread == BUSY_THREAD], "of_child"
    )
    parent = next(it.name for it in lab.files.iterdir() if f"-{done.result}-" not in it.name)
    names = [qualnames(names_in_images(lab, pid)) for pid in (parent.split("-")[1], done.result)]
    assert [[it for it in each if it.startswith("of_")] for each in names] == [
        ["of_parent"] * 2,
        ["of_child"] * 2,
    ]


@pytest.mark.parametrize("version", ["3.6", "3.11", "debian"])
def test_past_the_budget_code_runs_unnamed_with_one_warning(lab, python):
    done = lab.run(python, PROGRAM, "many_hot", 100, env={**FLAT.env, "PERFTRAMP_FLAT_MB": "2"})
    (warning,) = done.err.splitlines()
    assert "PERFTRAMP_FLAT_MB" in warning and done.result["total"] == 100 * sum(range(100))
    copies = evaluator_copies(done.pid)
    assert (done.result["flat_mb"], done.result["copies"]) == (2, len(copies))
    assert 1.7 * 2**20 < sum(size for _, size, _ in copies) <= 2 * 2**20


@pytest.mark.parametrize("version", ["3.9"])
def test_loops_that_run_once_leave_enough_budget_for_hot_code(lab, python):
    done = lab.run(python, PROGRAM, "many_loops", 400, env={**FLAT.env, "PERFTRAMP_FLAT_MB": "8"})
    names = qualnames(name for _, _, name in evaluator_copies(done.pid))
    assert {"loop_0", "hot_2"} <= set(names) and "loop_399" not in names
    assert len(done.warnings) == 1


@pytest.mark.parametrize("version", ["3.8", "debian"])
@pytest.mark.parametrize("how", ["large", "small_stack"])
def test_activation_works_late_and_on_a_small_stack(lab, python, how):
    done = lab.run(python, PROGRAM, how)
    assert "hot_2" in qualnames(name for _, _, name in evaluator_copies(done.pid))
    assert (done.result["total"], done.err) == (300, "")


@pytest.mark.parametrize("version", ["3.10"])
def test_raising_the_budget_gives_copies_to_code_that_had_none(lab, python):
    done = lab.run(python, PROGRAM, "raised_budget")
    names = qualnames(name for _, _, name in evaluator_copies(done.pid))
    assert sum(name.startswith("hot_") for name in names) == 60


@pytest.mark.parametrize("version", ["3.7", "debian"])
def test_when_no_more_copies_can_be_made_the_rest_keeps_its_trampolines(lab, python):
    done = lab.run(python, PROGRAM, "no_more_copies")
    (warning,) = done.err.splitlines()
    assert "ulimit -f" in warning and "only if perf records a call graph" in warning
    assert (done.result["active"], done.result["total"]) == (True, 100 * sum(range(100)))
    assert qualnames(names_in_images(lab, done.pid)).count("hot_99") == 1


def assert_mixed_instead(done, cause):
    (warning,) = done.err.splitlines()
    assert cause in warning and "Using mixed mode" in warning
    assert done.result.items() >= {"active": True, "mode": "mixed", "copies": 0}.items()


def padding_in(lab, code):
    """Return the offset and the length of an instruction in `code` that is never run."""
    path = lab.folder / "code"
    path.write_bytes(code)
    listing = run_tool(["objdump", "-D", "-w", "-b", "binary", "-m", "i386:x86-64", path])
    found = re.search(r"\tjmp.*\n *([0-9a-f]+):\t([^\t]*)\t.*nop", listing)
    return int(found[1], 16), len(found[2].split())


@pytest.mark.parametrize("version", ["3.9"])
def test_an_evaluator_with_a_breakpoint_is_refused(lab, python):
    program = lab.start(python, PROGRAM, "evaluator")
    with open(f"/proc/{program.pid}/mem", "r+b", buffering=0) as memory:
        entry = int(program.read_line())
        offset, length = padding_in(lab, os.pread(memory.fileno(), 20000, entry))
        os.pwrite(memory.fileno(), b"\xcc" * length, entry + offset)
    program.write_line()
    assert_mixed_instead(program.finish(), "breakpoint")


@pytest.mark.parametrize("version", ["3.9", "debian", "conda"])
def test_flat_mode_is_refused_without_free_addresses_for_the_home(lab, python):
    assert_mixed_instead(lab.run(python, PROGRAM, "crowded"), "lowest 4 MB")


@pytest.mark.parametrize("version", ["3.11"])
def test_flat_mode_is_refused_with_a_jitdump(lab, python):
    done = lab.run(python, PROGRAMS / "status.py", env={**FLAT.env, **JITDUMP.env})
    assert_mixed_instead(done, "jitdump")
