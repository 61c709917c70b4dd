"""With --lines, the innermost function's time is charged to the line that was running."""

import json
import os
import re
from collections import Counter

import pytest
from support.clocks import clock_comparison
from support.command import Command, ordinary_user, warnings
from support.formats import READERS, functions
from support.lab import DEEP
from support.machine import PROGRAMS, run_tool
from support.matrix import FREE_THREADED, INTERPRETERS, by_default

PROGRAM = PROGRAMS / "three_lines.py"
#: The emulated aarch64 machines have one slow processor, and lose samples at a higher rate.
RATE = 4000 if os.uname().machine == "x86_64" else 999


def shares_by_line(stacks):
    """Of the samples in the measured function. A line that was not found is "?"."""
    lines = Counter()
    for stack, weight in stacks.items():
        if found := re.fullmatch(r"(?:bytecode|calls) \(.*:(\d+|\?)\)", stack[-1]):
            lines[found[1]] += weight
    return {line: 100 * weight / lines.total() for line, weight in lines.items()}


def assert_right_shares(lab, version, *arguments):
    command = Command(lab, version)
    flags = ["--lines", "--python-only", "--rate", RATE]
    done, stacks = command.record([command.python, PROGRAM, *arguments], *flags)
    expected, found = json.loads(done.out), shares_by_line(stacks)
    assert warnings(done) == "" and found.get("?", 0) < 1, found
    with clock_comparison():
        assert {line: found.get(line, 0) for line in expected} == pytest.approx(expected, abs=3), (
            found
        )


@pytest.mark.parametrize("kind", ["bytecode", "calls"])
@pytest.mark.parametrize("version", [*INTERPRETERS, "tail-calls"])
@pytest.mark.compares_clocks
def test_each_line_gets_its_share(lab, version, kind):
    assert_right_shares(lab, version, kind)


@pytest.mark.parametrize("version", by_default("3.6", "3.11", "debian", among=INTERPRETERS))
@pytest.mark.compares_clocks
def test_a_line_with_one_long_call_gets_its_share(lab, version):
    assert_right_shares(lab, version, "long calls")


@pytest.mark.parametrize("version", FREE_THREADED)
@pytest.mark.compares_clocks
def test_a_threads_own_copy_of_the_bytecode_has_lines(lab, version):
    assert_right_shares(lab, version, "bytecode", "in a thread")


@pytest.mark.compares_clocks
def test_every_format_and_the_table_have_the_running_line(lab, command):
    outputs = [word for name in [*READERS, "out.txt"] for word in ["-o", name]]
    flags = ["--lines", "--python-only", *outputs]
    done = command.run("record", *flags, "--", command.python, PROGRAM, "calls")
    line, share = max(json.loads(done.out).items(), key=lambda pair: pair[1])
    for name in set(READERS) - {"out.pb.gz"}:
        found = shares_by_line(READERS[name](lab.folder / name))
        with clock_comparison():
            assert found[line] == pytest.approx(share, abs=5), name
    listing = run_tool(["go", "tool", "pprof", "-lines", "-top", lab.folder / "out.pb.gz"])
    assert re.search(rf"cum%\n.* calls .*three_lines.py:{line}\n", listing)
    table = (lab.folder / "out.txt").read_text()
    assert re.search(rf"%  calls \(\S+py\)\n.*%    calls \(\S+py:{line}\)\n", table), table


@pytest.mark.parametrize("flags", [[], ["--keep-data", "perf.data"]], ids=["no hook", "kept"])
def test_lines_are_stored_even_if_they_are_not_shown(lab, command, flags):
    program = [command.python, PROGRAM, "calls"]
    done, stacks = command.record(program, "--python-only", "-o", "out.pb.gz", *flags)
    command.remove_maps_after_test()
    expected = json.loads(done.out)
    busiest = max(expected, key=expected.get)
    assert stacks and shares_by_line(stacks) == {}
    assert re.search(rf"your own code.*\n.*%  calls \(\S+py:{busiest}\)", done.err), done.err

    command.record([command.python, PROGRAM, "bytecode"], "-o", "other.pb.gz")
    for file in ["out.pb.gz", *flags[1:]]:
        assert command.report(file, "--python-only")[1] == stacks
        found = shares_by_line(command.report(file, "--python-only", "--lines")[1])
        assert max(found, key=found.get) == busiest
        assert f"py:{busiest})" not in command.run("diff", file, "other.pb.gz").out
        assert f"py:{busiest})" in command.run("diff", "--lines", file, "other.pb.gz").out

    command.run("report", "out.pb.gz", "-o", "plain.folded")
    assert "no line numbers" in command.run("report", "--lines", "plain.folded", status=1).err


def test_a_line_that_cannot_be_found_says_so(lab, command, perf):
    """The call tree has only the lines of callers."""
    perf.record(DEEP, command.python, PROGRAM, "calls", env={"PERFTRAMP_LINES": 1})
    _, stacks = command.report(perf.data, "--python-only")
    assert shares_by_line(stacks) == {"?": 100}
    stack = max(stacks, key=stacks.get)
    assert functions(stack) == ["<module>", "main", "calls"] and re.search(r":\d+\)$", stack[1])


def test_frames_that_cannot_be_read_are_warned_of():
    """Only root may read the memory of a process that is not dumpable."""
    with ordinary_user() as (command, as_user):
        hide = "import ctypes, leaf, os; ctypes.CDLL(None).prctl(4, 0)\n"
        hide += "os.wait() if os.fork() else leaf.leaf()"
        program, env = [command.python, "-c", hide], {"PYTHONPATH": "programs"}
        done, _ = command.record(program, "--lines", env=env, **as_user)
        assert re.search(r"\d+% of the samples .* have no Python frames.*as root", warnings(done))
