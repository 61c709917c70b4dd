"""Suspended greenlets are shown as tasks are."""

import json

import pytest
from support.clocks import clock_comparison
from support.command import DEFAULT_RATE, perftramp
from support.formats import weight_through
from support.install import has_gevent, python_with_tools, python_with_wheel
from support.machine import PROGRAMS
from support.matrix import VERSIONS, by_default

SWITCHERS = PROGRAMS / "switchers.py"
#: Where there is no gevent, greenlet itself crashes in these programs.
WORKING = list(filter(has_gevent, VERSIONS))


def assert_dump_has_the_suspended_ones(lab, python):
    process = lab.start(python, SWITCHERS, "parked", 300)
    process.read_line()
    tasks = json.loads(lab.run(perftramp(), "dump", process.pid, "--tasks", "--json").out)["tasks"]
    stacks = [[frame["name"] for frame in task["frames"]] for task in tasks]
    assert stacks == [["inner", "generate", "outer"]] * 300
    assert all(task["is_greenlet"] for task in tasks)


@pytest.mark.parametrize(
    "version", by_default("3.6", "3.9", "3.11", "3.13", "3.14t", among=WORKING)
)
def test_dump_shows_every_suspended_greenlet(lab, version):
    assert_dump_has_the_suspended_ones(lab, python_with_tools(version))


def test_the_layout_of_greenlet_1_is_read_too(lab):
    assert_dump_has_the_suspended_ones(lab, python_with_wheel("3.9", "greenlet==1.1.3"))


@pytest.mark.parametrize("version", by_default("3.9", "3.13", among=WORKING))
@pytest.mark.compares_clocks
def test_a_greenlet_that_joins_others_is_their_caller(command, version):
    done, stacks = command.record([python_with_tools(version), SWITCHERS, "joined"], "--wall")
    for name, seconds in done.result.items():
        found = weight_through(stacks, "joined", "request", name)
        with clock_comparison():
            assert found / DEFAULT_RATE == pytest.approx(seconds, rel=0.15), name
    with clock_comparison():
        whole = weight_through(stacks, "request") / DEFAULT_RATE
        assert whole == pytest.approx(sum(done.result.values()), rel=0.1)


@pytest.mark.compares_clocks
def test_waiting_for_a_greenlet_of_eventlet_counts_once(command):
    python = python_with_wheel("3.13", "eventlet")
    _, stacks = command.record([python, SWITCHERS, "nested_in_eventlet"], "--wall")
    with clock_comparison():
        sleeping = weight_through(stacks, "nested_in_eventlet", "sleep")
        assert sleeping / DEFAULT_RATE == pytest.approx(0.6, rel=0.2)
        assert weight_through(stacks, "[awaiting]") == pytest.approx(sleeping, rel=0.1)


@pytest.mark.compares_clocks
def test_a_burst_of_greenlets_is_found_in_a_large_process(command):
    done, stacks = command.record([python_with_tools("3.13"), SWITCHERS, "burst"], "--wall")
    with clock_comparison():
        found = weight_through(stacks, "long_wait") / DEFAULT_RATE
        assert found == pytest.approx(done.result["long_wait"], rel=0.25)
