"""The CPU time of a native library's threads counts for the Python line that calls the library."""

import re

import pytest
from support import sources
from support.clocks import clock_comparison
from support.command import DEFAULT_RATE
from support.compiler import compiled
from support.formats import weight_through
from support.install import python_with_wheel
from support.machine import PROGRAMS
from support.preload import base_python

POOLS = PROGRAMS / "pools.py"
MARKER = "[in other threads]"


def program(name, version="3.9"):
    return [base_python(version), POOLS, name, compiled(PROGRAMS / "native_pool.c", version)]


@pytest.mark.parametrize("source", sources.SOURCES)
@pytest.mark.compares_clocks
def test_each_line_gets_the_time_of_the_threads_that_work_for_it(lab, source):
    done, stacks = sources.record(lab, source, program("native", "3.14"))
    real = done.result
    whole = (
        weight_through(stacks, "native")
        + weight_through(stacks, "serve")
        - weight_through(stacks, MARKER)
    )
    for name, seconds in real.items():
        with clock_comparison():
            share = weight_through(stacks, name) / whole
            assert share == pytest.approx(seconds / sum(real.values()), abs=0.04), name
    assert weight_through(stacks, "long_calls", MARKER, "serve", "crunch") > 0


def test_work_that_no_line_has_asked_for_stays_with_its_thread(command):
    done, stacks = command.record(program("background"))
    assert weight_through(stacks, MARKER) < 0.1 * weight_through(stacks, "work_in_background")
    assert re.search(r"\d\d% of the CPU time is shown under the names of native", done.err)


@pytest.mark.compares_clocks
def test_a_call_of_polars_gets_its_time(command):
    done, stacks = command.record([python_with_wheel("3.13", "polars"), POOLS, "with_polars"])
    with clock_comparison():
        assert weight_through(stacks, "rank") / DEFAULT_RATE == pytest.approx(done.result, rel=0.1)
