"""The command reads an interpreter that uses musl, also if it has itself been built for glibc."""

import re

from support.dump import state_of, wait_for_threads
from support.formats import weight_through, weight_under
from support.machine import PROGRAMS, provisioned


def program(*arguments):
    return [provisioned("python/musl"), PROGRAMS / "sleeping_and_busy.py", *arguments]


def start(lab):
    process = lab.start(*program())
    process.read_line()
    return process


def test_dump_shows_each_threads_name_and_stack(lab):
    def is_settled(threads):
        return any(state_of(threads, name) == "waiting: sleep" for name in threads)

    threads = wait_for_threads(lab, start(lab).pid, is_settled)
    assert set(threads) == {"MainThread", "sleeping"}
    assert [frame["name"] for frame in threads["sleeping"]["frames"][:2]] == [
        "sleeper",
        "Thread.run",
    ]
    assert [frame["name"] for frame in threads["MainThread"]["frames"][-2:]] == ["main", "<module>"]


def test_waits_have_python_frames(command):
    _, stacks = command.record(program(0.6), "--wall")
    assert weight_through(stacks, "Thread.run", "sleeper", "[waiting: sleep]") > 200


def test_cpu_time_has_python_frames(command):
    _, stacks = command.record(program(1))
    assert weight_under(stacks, "<module>", "main", "spin") > 0.7 * stacks.total()


def test_top_shows_the_running_function(lab, command):
    done = command.run("top", "-p", start(lab).pid, "-d", 1.2)
    assert re.search(r"function\n(.*\n)?.*spin \(", done.out), done.out
