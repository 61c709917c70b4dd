"""`record --wall` leaves out what only waits for work, and never a hang."""

import pytest
from support.clocks import clock_comparison
from support.command import DEFAULT_RATE, Command
from support.compiler import compiled
from support.formats import read_folded, weight_through
from support.machine import PROGRAMS
from support.matrix import by_default

SECONDS = 0.6


def record(command, version, name, *flags):
    library = compiled(PROGRAMS / "native_pool.c", version)
    process = command.lab.start(command.python, PROGRAMS / "pools.py", name, library)
    process.read_line()
    flags = ["--wall", "-d", SECONDS, "-p", process.pid, "-o", command.folded, *flags]
    return command.run("record", *flags), read_folded(command.folded)


@pytest.mark.parametrize("version", by_default("3.6", "3.11", "3.15"))
@pytest.mark.compares_clocks
def test_idle_threads_are_one_total_and_hangs_are_shown(lab, version):
    command = Command(lab, version)
    done, stacks = record(command, version, "mostly_idle", "-o", "out.pb.gz")
    shown = ["slow_part", "await_reply", "_WorkItem.run", "Future.result", "wait_for_mutex"]
    with clock_comparison():
        for name in shown:
            assert weight_through(stacks, name) == pytest.approx(stacks.total() / 5, rel=0.1), name
    assert "only waited for work; --idle shows" in done.err

    _, everything = command.report("out.pb.gz", "--idle")
    for name in "accept", "consume", "consume_until_none", "_worker", "worker", "serve":
        with clock_comparison():
            assert weight_through(everything, name, "[idle]") > 0.7 * SECONDS * DEFAULT_RATE, name


@pytest.mark.parametrize("program", ["starved", "starved_without_main_thread"])
def test_a_consumer_is_not_idle_if_nothing_could_bring_it_work(command, program):
    _, stacks = record(command, "3.9", program)
    assert weight_through(stacks, "consume", "[waiting: lock]") > 0.4 * stacks.total()


@pytest.mark.parametrize("version", by_default("3.6", "3.11", "3.12", "3.13", "3.15"))
def test_tasks_that_hang_are_shown_but_a_consumer_is_not(lab, version):
    command = Command(lab, version)
    process = lab.start(command.python, PROGRAMS / "awaiters.py", "hanging")
    process.read_line()
    command.run("record", "--wall", "-d", 0.3, "-p", process.pid, "-o", command.folded)
    stacks = read_folded(command.folded)
    for name in "await_reply", "never_woken", "use_connections", "retry":
        assert 0.2 < weight_through(stacks, name, "[awaiting]") / stacks.total() < 0.3, name
    assert weight_through(stacks, "consume") == 0
