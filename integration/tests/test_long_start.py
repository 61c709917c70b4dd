"""A start-up cannot use up the names and call paths that the later hot code needs."""

import pytest
from support.lab import DEEP, LINES, MIXED, PLAIN
from support.machine import PROGRAMS
from support.matrix import by_default
from support.perf import assert_nearly_all

LONG_START = PROGRAMS / "long_start.py"
STEP = ["step", *["nest"] * 20, "step.<locals>.<lambda>", "leaf"]
LOOP = ["<module>", "run_named", "then_loop", *["nest"] * 40, "loop", *STEP]


def assert_is_bounded(done):
    assert done.result["names"] <= 150_001 and done.result["nodes"] <= 750_000
    (warning,) = done.warnings
    assert "until they prove hot" in warning


@pytest.mark.parametrize("version", by_default("3.9"))
@pytest.mark.parametrize(
    "setup, start_up",
    [
        (LINES, "paths"),
        pytest.param(LINES, "repeated_paths", marks=pytest.mark.long),
        (LINES, "lines"),
        (DEEP, "paths_without_lines"),
        pytest.param(DEEP, "names", marks=pytest.mark.long),
    ],
)
def test_a_later_loop_has_all_its_callers(perf, python, setup, start_up):
    done = perf.record(setup, python, LONG_START, "then_loop", start_up)
    chains = [sample.chain for sample in perf.busy_samples()]
    # perf cannot unwind the samples that fall into the leaf's own set-up, such as a clock read.
    assert chains.count([]) < 0.2 * len(chains)
    assert_nearly_all([chain for chain in chains if chain], LOOP)
    assert_is_bounded(done)


@pytest.mark.parametrize("version", by_default("3.11"))
@pytest.mark.parametrize("start_up", ["paths", pytest.param("names", marks=pytest.mark.long)])
def test_a_later_function_that_is_called_once_has_its_callers(perf, python, start_up):
    done = perf.record(LINES, python, LONG_START, "then_one_long_call", start_up)
    expected = ["<module>", "run_named", "then_one_long_call", "leaf"]
    assert_nearly_all([sample.chain for sample in perf.busy_samples()], expected)
    assert_is_bounded(done)


@pytest.mark.parametrize("version", by_default("3.8", "3.9"))
def test_a_later_handler_of_thrown_exceptions_has_its_awaiters(perf, python):
    perf.record(LINES, python, LONG_START, "then_throws", "paths")
    chains = [sample.chain for sample in perf.busy_samples() if sample.chain]
    callers = ["<module>", "run_named", "then_throws", *["nest"] * 40, "throw_often"]
    expected = [*callers, *["awaiter"] * 3, "handler", "in_handler", "leaf"]
    # The first throws end in a marker, until their path has proved hot.
    assert_nearly_all(chains[len(chains) // 4 :], expected)


@pytest.mark.long
@pytest.mark.parametrize("version", by_default("3.11"))
def test_later_hot_functions_have_names_in_mixed_mode(perf, python):
    done = perf.record(MIXED, python, LONG_START, "then_loop", "names")
    assert_nearly_all([sample.chain[-3:] for sample in perf.busy_samples()], STEP[-3:])
    assert_is_bounded(done)


@pytest.mark.parametrize("version", by_default("3.11"))
def test_a_later_hot_function_has_its_name_in_flat_mode(perf, python):
    perf.record(PLAIN, python, LONG_START, "then_one_long_call", "names")
    assert "py::leaf:" in perf.read("report", "--comm", "busy-leaf", "--sort", "sym", "-q")
