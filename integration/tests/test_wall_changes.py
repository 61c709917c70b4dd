"""`record --wall` keeps up with threads and processes that change while they are polled."""

import shlex

import pytest
from support.clocks import clock_comparison
from support.command import DEFAULT_RATE, warnings
from support.compiler import compiled
from support.formats import weight_through
from support.machine import PROGRAMS
from support.matrix import by_default
from support.preload import base_python

PROGRAM = PROGRAMS / "late_frames.py"
SAMPLES_OF_ONE_CALL = pytest.approx(0.3 * DEFAULT_RATE, rel=0.15)


def assert_each_call_has_its_time(stacks):
    with clock_comparison():
        found = [weight_through(stacks, name) for name in ("one", "two", "three")]
        assert found == [SAMPLES_OF_ONE_CALL] * 3


@pytest.mark.parametrize("version", by_default("3.11", "3.14"))
@pytest.mark.compares_clocks
def test_each_callback_from_a_native_thread_has_its_frames(command, version):
    library = compiled(PROGRAMS / "native_caller.c", version)
    _, stacks = command.record([base_python(version), PROGRAM, "callbacks", library], "--wall")
    assert_each_call_has_its_time(stacks)


@pytest.mark.parametrize("version", by_default("3.14", among=["3.13", "3.14", "3.14t", "3.15"]))
@pytest.mark.compares_clocks
def test_each_call_into_a_sub_interpreter_has_its_frames(command, version):
    _, stacks = command.record([base_python(version), PROGRAM, "sub_interpreter"], "--wall")
    assert_each_call_has_its_time(stacks)


@pytest.mark.compares_clocks
def test_a_job_is_under_a_task_only_while_that_awaits_it(command):
    program = [base_python("3.11"), PROGRAM, "job_with_and_without_awaiter"]
    _, stacks = command.record(program, "--wall")
    with clock_comparison():
        assert weight_through(stacks, "one") / 3 == SAMPLES_OF_ONE_CALL
        awaited = weight_through(stacks, "job_with_and_without_awaiter.<locals>.handler", "one")
        assert awaited == SAMPLES_OF_ONE_CALL


@pytest.mark.compares_clocks
def test_short_jobs_between_short_event_loops_are_under_no_task(command):
    name = "short_jobs_with_and_without_awaiter"
    _, stacks = command.record([base_python("3.11"), PROGRAM, name], "--wall")
    with clock_comparison():
        awaited = weight_through(stacks, f"{name}.<locals>.handler", f"{name}.<locals>.job")
        assert awaited / weight_through(stacks, f"{name}.<locals>.job") == pytest.approx(
            1 / 3, abs=0.1
        )


@pytest.mark.parametrize("delay", [2.1, 2.2])
@pytest.mark.compares_clocks
def test_an_interpreter_that_replaces_an_old_shell_has_frames_at_once(command, delay):
    python = shlex.join([str(base_python("3.11")), str(PROGRAM), "one"])
    _, stacks = command.record(["sh", "-c", f"sleep {delay}; exec {python}"], "--wall")
    with clock_comparison():
        assert weight_through(stacks, "one") == SAMPLES_OF_ONE_CALL


def test_children_that_end_while_they_are_read_cause_no_warning(command):
    script = "for count in $(seq 2000); do /bin/true; done"
    done, _ = command.record(["sh", "-c", script], "--wall")
    assert "are missing" not in warnings(done)
