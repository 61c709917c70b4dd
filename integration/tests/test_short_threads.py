"""A program that starts thousands of short threads has a whole profile."""

import json
import re

import pytest
from support.clocks import clock_comparison
from support.command import DEFAULT_RATE, warnings
from support.formats import weight_through
from support.machine import PROGRAMS
from support.matrix import OWN_PYTHON
from support.preload import base_python
from support.sources import SOURCES, record


def bursts(size, count):
    return [base_python(OWN_PYTHON), PROGRAMS / "thread_per_request.py", str(size), str(count)]


@pytest.mark.parametrize("source", SOURCES)
def test_no_record_is_lost_while_threads_end_on_other_cpus(lab, source):
    done, _ = record(lab, source, bursts(100, 200))

    assert "because 20001 threads or processes ended" in warnings(done)
    assert "perftramp lost" not in warnings(done)


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.compares_clocks
def test_lost_context_switches_are_not_lost_samples(lab, command, source):
    program = command.profiled("switch_while_recorder_is_stopped")
    done, _ = record(lab, source, program, "--perf-arg=--mmap-pages=256")

    lost = int(re.search(r"lost (\d+) samples", warnings(done))[1])
    with clock_comparison():
        assert 200 < lost < 1.2 * done.result * DEFAULT_RATE


@pytest.mark.parametrize("size, count", [(1, 200), (20, 400), (100, 200)])
@pytest.mark.compares_clocks
def test_the_waits_of_short_threads_add_up(command, size, count):
    done, stacks = command.record(bursts(size, count), "--wall")

    with clock_comparison():
        seconds = weight_through(stacks, "request") / DEFAULT_RATE
        assert seconds == pytest.approx(done.result, rel=0.15)


@pytest.mark.compares_clocks
def test_short_threads_still_count_after_many_have_ended_at_once(lab, command):
    server = lab.start(base_python(OWN_PYTHON), PROGRAMS / "threading_workers.py")
    server.read_line()
    recording = lab.start(command.program, "record", "-p", server.pid, "-o", "out.pb.gz")
    assert "recording process" in recording.read_line(recording.stderr)
    server.write_line()
    last_process, seconds = json.loads(server.read_line())
    recording.finish()

    _, stacks = command.report("out.pb.gz", "--process", last_process)
    with clock_comparison():
        assert 0.9 * seconds < stacks.total() / DEFAULT_RATE < 1.5 * seconds
