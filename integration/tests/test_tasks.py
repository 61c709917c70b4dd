"""`record --tasks` and `dump --tasks` show suspended asyncio tasks."""

import json
import re
from collections import Counter

import pytest
from support.clocks import clock_comparison
from support.command import DEFAULT_RATE, Command, perftramp, warnings
from support.formats import functions, read_folded, weight_through, weight_under
from support.install import python_with_wheel
from support.machine import PROGRAMS
from support.matrix import INTERPRETERS, by_default
from support.preload import base_python

AWAITERS = PROGRAMS / "awaiters.py"
HAS_NO_TASK_NAMES = ["3.6", "3.7"]


def assert_requests_add_up(command, python, *loop):
    done, stacks = command.record([python, AWAITERS, "serve", *loop], "--tasks", "--idle")
    callers = ["serve", "client", "request"]
    # The program's own clock includes the waits for the event loop, which --idle shows.
    database = weight_under(stacks, *callers, "rows", "database", "sleep")
    cache = weight_under(stacks, *callers, "wait_for", "cache", "sleep")
    stacks = Counter({it: count for it, count in stacks.items() if it[-1] == "[awaiting]"})
    real = json.loads(done.out)
    with clock_comparison():
        assert database / (database + cache) == pytest.approx(
            real["database"] / sum(real.values()), abs=0.05
        )
        assert (database + cache) / DEFAULT_RATE == pytest.approx(sum(real.values()), rel=0.1)
    line = AWAITERS.read_text().splitlines().index("    await database()") + 1
    assert max(stacks, key=stacks.get)[3].endswith(f"awaiters.py:{line})")
    assert functions(max(stacks, key=stacks.get))[0] == "serve" and warnings(done) == ""


@pytest.mark.parametrize(
    "version", by_default("3.6", "3.10", "3.13", "3.15", "debian", among=INTERPRETERS)
)
@pytest.mark.compares_clocks
def test_each_await_gets_its_share(command, version):
    assert_requests_add_up(command, base_python(version))


@pytest.mark.parametrize("version", by_default("3.11", among=["3.8", "3.11", "3.14"]))
@pytest.mark.compares_clocks
def test_uvloop_changes_nothing(command, version):
    assert_requests_add_up(command, python_with_wheel(version, "uvloop"), "uvloop")


@pytest.mark.parametrize("version", by_default("3.6", "3.10", "3.13", "3.15", among=INTERPRETERS))
@pytest.mark.compares_clocks
def test_work_in_other_tasks_and_threads_counts_once_under_its_awaiter(command, version):
    done, stacks = command.record([base_python(version), AWAITERS, "delegating"], "--wall")
    real = json.loads(done.out)
    with clock_comparison():
        whole = weight_through(stacks, "delegating") / DEFAULT_RATE
        assert whole == pytest.approx(sum(real.values()), rel=0.1)
    for name in real:
        worker = "job" if name in ("with_all_nested", "with_to_thread") else "member"
        with clock_comparison():
            in_worker = weight_through(stacks, "delegating", name, worker)
            assert in_worker > 0.8 * weight_through(stacks, "delegating", name), name
            assert weight_through(stacks, "delegating", name, worker, "compute") > 0, name
    for worker in "job", "member":
        with clock_comparison():
            assert weight_through(stacks, "delegating", worker) > 0.97 * weight_through(
                stacks, worker
            )


@pytest.mark.compares_clocks
def test_a_blocking_call_in_a_coroutine_is_pointed_out(command):
    done, stacks = command.record([command.python, AWAITERS, "blocking"], "--tasks")
    with clock_comparison():
        assert weight_through(stacks, "blocking", "handler", "[waiting: sleep]") == pytest.approx(
            400, abs=70
        )
        assert re.search(
            r"coroutine handler \(\S+:\d+\) blocked its event loop for 0\.[345]", done.err
        )


@pytest.mark.parametrize("version", INTERPRETERS)
def test_dump_shows_which_task_awaits_which(lab, version):
    process = lab.start(base_python(version), AWAITERS, "idle")
    process.read_line()
    tasks = json.loads(lab.run(perftramp(), "dump", process.pid, "--tasks", "--json").out)["tasks"]
    by_outermost = {task["frames"][-1]["name"]: task for task in tasks}
    assert set(by_outermost) == {"idle", "in_group", "forever"}
    member = by_outermost["forever"]
    assert [frame["name"] for frame in member["frames"]] == ["Event.wait", "forever"]
    assert tasks[member["awaited_by"]] == by_outermost["in_group"]
    if version not in HAS_NO_TASK_NAMES:
        assert by_outermost["idle"]["name"] == "Task-1"
        text = lab.run(perftramp(), "dump", process.pid, "--tasks").out
        assert 'Task "member": suspended, awaited by "the group"\n    Event.wait (' in text


@pytest.mark.parametrize("version", ["3.9", "3.14"])
@pytest.mark.compares_clocks
def test_ten_thousand_tasks_lower_the_rate_and_keep_their_time(lab, version):
    process = lab.start(base_python(version), AWAITERS, "idle", "asyncio", 10_000)
    process.read_line()
    done = lab.run(perftramp(), "record", "-p", process.pid, "--tasks", "-d", 1, "-o", "out.folded")
    assert "the rate for tasks and greenlets was lowered" in done.err
    stacks = read_folded(lab.folder / "out.folded")
    member = weight_under(stacks, "member", "forever")
    with clock_comparison():
        assert weight_under(stacks, "extra", "forever") / member == pytest.approx(10_000, rel=0.01)
        assert member > 0.95 * DEFAULT_RATE


def test_a_program_without_asyncio_is_told_so(command):
    assert "has imported asyncio" in warnings(
        command.record(command.profiled("in_fork"), "--tasks")[0]
    )


def test_tasks_are_found_if_the_import_of_asyncio_is_slow(lab):
    """The module makes a set for its tasks, and replaces it a few lines later."""
    slowly = """if True:
        import runpy, sys, time
        def trace(frame, event, argument):
            if frame.f_globals.get("__name__") == "asyncio.tasks":
                time.sleep(0.03 * ("_all_tasks" in frame.f_globals))
                return trace
        sys.settrace(trace)
        import asyncio
        sys.settrace(None)
        runpy.run_path(sys.argv.pop(1))"""
    command = Command(lab, "3.10")
    program = [command.python, "-c", slowly, PROGRAMS / "awaiters.py", "blocking"]
    assert weight_under(command.record(program, "--tasks")[1], "blocking", "sleep") > 100


@pytest.mark.parametrize("version", by_default("3.7", "3.10", "3.14", among=INTERPRETERS))
def test_no_suspended_task_is_left_out(lab, version):
    process = lab.start(base_python(version), AWAITERS, "tangled")
    process.read_line()
    lab.run(perftramp(), "record", "--tasks", "-p", process.pid, "-d", 0.3, "-o", "out.folded")
    stacks = read_folded(lab.folder / "out.folded")
    names = ["with_shared", "in_cycle", "with_finished_member"]
    counts = [weight_under(stacks, it) / weight_under(stacks, "tangled") for it in names]
    assert counts == pytest.approx([5, 1, 1], abs=0.1)
