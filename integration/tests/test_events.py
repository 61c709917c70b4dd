"""Events other than CPU samples carry Python stacks."""

import os
import re
import subprocess
from collections import Counter

import pytest
from support.command import perftramp
from support.formats import functions, read_folded
from support.machine import ROOT, need, run_tool
from support.preload import base_python

JOURNAL = ROOT / "examples/events/journal.py"
HANDLER = ROOT / "examples/events/backtraces.py"
WRITES = "syscalls:sys_enter_write"
#: The innermost Python function of each event that the example causes on purpose.
EXPECTED = {
    WRITES: {"save_entries": 30, "save_index": 10},
    "page-faults": {"fill_cache": 200},
    "uprobe": {"read_settings": 20},
}


@pytest.fixture
def tracing():
    """A command prefix that mounts tracefs in a private mount namespace."""
    mount = "mountpoint -q /sys/kernel/tracing || mount -t tracefs tracefs /sys/kernel/tracing"
    command = ["unshare", "--mount", "sh", "-c", f'{mount} && exec "$@"', "sh"]
    need(
        os.geteuid() == 0 and subprocess.run([*command, "true"]).returncode == 0, "root and tracefs"
    )
    return command


@pytest.fixture
def event(request, lab, perf, tracing):
    """The event's name and environment. A uprobe is on a copy of libc that nothing else uses."""
    if request.param != "uprobe":
        yield request.param, {}
        return
    libc = re.search(r"=> (\S+/libc\.so\.6)", run_tool(["ldd", "/bin/sh"]))[1]
    (lab.folder / "lib").mkdir()
    run_tool(["cp", libc, lab.folder / "lib"])
    name = f"perftramp_test:getenv_{os.getpid()}"
    lab.run(*tracing, perf.program, "probe", "-x", "lib/libc.so.6", "--add", f"{name}=getenv")
    yield name, {"LD_LIBRARY_PATH": lab.folder / "lib"}
    lab.run(*tracing, perf.program, "probe", "--del", f"{name}*")


def assert_counts(found, kind):
    for function, count in EXPECTED[kind].items():
        # Running a function for the first time can touch a few new pages.
        assert count <= found[function] <= count + (20 if kind == "page-faults" else 0), found


@pytest.mark.parametrize("event, kind", [(it, it) for it in EXPECTED], indirect=["event"])
@pytest.mark.parametrize("version", ["3.6", "debian"])
def test_the_handler_prints_each_events_mixed_backtrace(lab, perf, tracing, version, event, kind):
    name, env = event
    record = ["record", "--no-bpf-event", "-N", "-m", "32M", "-c", "1", "--call-graph", "dwarf"]
    record = [perftramp(), "run", "--", perf.program, *record, "-o", "perf.data", "-e", name]
    lab.run(*tracing, *record, "--", base_python(version), "-S", JOURNAL, env=env)
    lab.pids.update(int(it.name.split("-")[1]) for it in lab.files.iterdir())
    need(
        "libpython: [ on" in run_tool([perf.program, "version", "--build-options"]),
        "perf with Python",
    )
    text = lab.run(perf.program, "script", "-i", "perf.data", "-s", HANDLER).out
    found = Counter()
    for backtrace in text.split("\n\n"):
        python = re.findall(rf"^    Python  (\S+)  \({re.escape(str(JOURNAL))}\)$", backtrace, re.M)
        if python[1:] == ["main", "<module>"]:
            found[python[0]] += 1
            assert backtrace.startswith(name) and "C       _PyEval_EvalFrameDefault" in backtrace
    assert_counts(found, kind)


@pytest.mark.parametrize("event, kind", [(it, it) for it in EXPECTED], indirect=["event"])
def test_record_counts_by_event(lab, tracing, event, kind):
    name, env = event
    record = [perftramp(), "record", "--event", name, "-o", "out.folded"]
    record += ["--perf-arg=-c1"] if kind == "page-faults" else []
    done = lab.run(*tracing, *record, "--", base_python("3.9"), "-BS", JOURNAL, env=env)
    found = Counter()
    for stack, count in read_folded(lab.folder / "out.folded").items():
        python = functions(frame for frame in stack if JOURNAL.name in frame)
        found.update(dict.fromkeys(python[-1:], count))
    assert_counts(found, kind)
    if kind == WRITES:
        assert "40 samples" in done.err and "own work are left out" in done.err
