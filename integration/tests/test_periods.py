"""`record --every` writes a file for each period, and `report` and `diff` add such files up."""

import os
import re
import shutil
import signal
import time
from datetime import datetime, timezone

import pytest
from support.clocks import clock_comparison
from support.command import in_mount_namespace, warnings
from support.formats import read_pprof, weight_under
from support.lab import wait_until
from support.machine import PROGRAMS

PHASES = PROGRAMS / "phases.py"
NAME = re.compile(r"\d{4}-\d\d-\d\dT\d\d-\d\d-\d\d(\.\d{3})?Z\.pb\.gz")


def record(command, period, *phases, flags=()):
    words = ["--every", period, "-o", "out", *flags, "--", command.python, PHASES, *phases]
    return command.run("record", *words)


def files(lab):
    return sorted((lab.folder / "out").glob("*"))


def utc(seconds):
    return datetime.fromtimestamp(seconds, timezone.utc).isoformat()


@pytest.mark.compares_clocks
def test_the_files_together_have_each_sample_once(lab, command):
    done = record(command, 0.1, "first:0.6", "in_workers:1", flags=["-F", 965])
    assert len(files(lab)) >= 16 and all(NAME.fullmatch(it.name) for it in files(lab))
    assert warnings(done) == ""

    reported, stacks = command.report("out")
    assert f"the sum of {len(files(lab))} profiles" in reported.err
    for name, times in done.result.items():
        with clock_comparison():
            assert weight_under(stacks, name) / 965 == pytest.approx(times["CPU"], abs=0.05)


@pytest.mark.compares_clocks
def test_a_range_of_time_has_what_ran_then(lab, command):
    times = record(command, 0.2, "first:0.8", "second:0.8").result
    change = times["second"]["start"]
    _, before = command.report("out", "--until", utc(change - 0.2))
    _, after = command.report("out", "--since", utc(change + 0.2))
    assert weight_under(before, "first") > 0 and weight_under(after, "second") > 0
    with clock_comparison():
        assert weight_under(before, "second") == weight_under(after, "first") == 0

    in_tokyo = {"TZ": "JST-9"}
    typed = datetime.fromtimestamp(change + 0.2 + 9 * 3600, timezone.utc).strftime("%H:%M:%S.%f")
    reported, same = command.report("out", "--since", typed, env=in_tokyo)
    assert same == after and " JST to " in reported.err
    assert command.report("out", "--since", "1h")[1] == command.report("out")[1]
    said = command.run("report", "out", "--until", "1h", status=1).err
    assert "no profile is in the range" in said and "they start from" in said


def test_the_default_rate_is_low_and_other_tools_read_each_file(lab, command):
    record(command, 3600, "first:0.5")
    assert 0 < sum(weight_under(read_pprof(file), "first") for file in files(lab)) <= 0.6 * 99


def test_only_the_oldest_of_its_own_files_are_removed(lab, command):
    record(command, 0.1, "first:0.3")
    earlier = files(lab)
    others = [
        lab.folder / "out" / name
        for name in ["notes.txt", "outage.pb.gz", "2001-01-01T00-00-00Z.pb.gz"]
    ]
    for path in others:
        shutil.copy(earlier[0], path)

    record(command, 0.1, "first:0.8", flags=["--keep", 3])
    assert all(path.exists() for path in others) and not any(path.exists() for path in earlier)
    assert len(files(lab)) == 3 + len(others)


def test_a_folder_counts_no_sample_twice(lab, command):
    record(command, 0.2, "first:0.5")
    _, stacks = command.report("out")
    shutil.copy(files(lab)[1], lab.folder / "out/outage.pb.gz")
    assert command.report("out")[1] == stacks
    assert "outside it" in command.run("report", "out", "-o", "out/all.pb.gz", status=1).err


@pytest.mark.compares_clocks
def test_periods_keep_their_samples_while_the_recorder_stalls(lab, command):
    process = lab.start(command.python, PHASES, "first:600")
    # At this rate, the kernel's buffer lasts through the stall.
    flags = ["--every", 0.4, "--rate", 10, "-o", "out", "-p", process.pid]
    recorder = lab.start(command.program, "record", *flags)
    wait_until(lambda: files(lab), "a file")
    recorder.send_signal(signal.SIGSTOP)
    time.sleep(1.2)
    recorder.send_signal(signal.SIGCONT)
    wait_until(lambda: len(files(lab)) >= 6, "six files")
    counts = [weight_under(read_pprof(file), "first") for file in files(lab)[1:6]]
    with clock_comparison():
        assert 0 < max(counts) <= 5, counts


def test_a_second_recording_may_not_remove_the_first_ones_files(lab, command):
    program = [command.python, PHASES, "at_request"]
    first = lab.start(command.program, "record", "--every", 1, "-o", "out", "--", *program)
    first.read_line()
    flags = ["--every", 1, "--keep", 1, "-o", "out", "--", "true"]
    assert "give each its own folder" in command.run("record", *flags, status=1).err


def test_a_full_disk_loses_no_period(lab, command):
    script = """mkdir small && mount -t tmpfs -o size=1m tmpfs small
        cat /dev/zero >small/filler 2>/dev/null
        mkfifo said
        "$@" 2>said &
        exec <said
        grep -m 1 "No space left" && rm small/filler && cat && wait $! && cp -r small/out .
        exit"""
    record = [command.program, "record", "--every", 0.1, "-o", "small/out", "--"]
    done = lab.run(*in_mount_namespace(script), *record, command.python, PHASES, "first:1.5")
    assert "can be written to again" in done.out

    starts = [datetime.strptime(it.name, "%Y-%m-%dT%H-%M-%S.%fZ.pb.gz") for it in files(lab)]
    gaps = {(later - earlier).total_seconds() for earlier, later in zip(starts[1:], starts[2:])}
    assert gaps == {0.1} and len(starts) >= 15


def test_a_signal_ends_the_last_period_of_a_running_process(lab, command):
    process = lab.start(command.python, PHASES, "first:600")
    recorder = lab.start(command.program, "record", "--every", 0.2, "-o", "out", "-p", process.pid)
    wait_until(lambda: len(files(lab)) >= 2, "two files")
    recorder.send_signal(signal.SIGTERM)
    said = recorder.finish().err
    assert f"wrote {len(files(lab))} profiles" in said
    assert weight_under(command.report("out")[1], "first") > 0


def test_ranks_are_added_up_and_folders_are_compared(lab, command):
    for folder, phase in ("before", "first:0.3"), ("after", "second:0.3"):
        (lab.folder / folder / "node").mkdir(parents=True)
        for output in f"{folder}/0.pb.gz", f"{folder}/node/1.pb.gz":
            command.run("record", "-o", output, "--", command.python, PHASES, phase)
    ranks = [command.report(it)[1] for it in ["before/0.pb.gz", "before/node/1.pb.gz"]]
    assert command.report("before", "before/0.pb.gz")[1] == ranks[0] + ranks[1]
    assert re.search(r"second \(", command.run("diff", "before", "after").out)

    (lab.folder / "before/2.pb.gz").write_bytes(b"\x1f\x8b" + os.urandom(3))
    reported, stacks = command.report("before")
    assert "1 of the files are left out" in warnings(reported) and stacks == ranks[0] + ranks[1]

    command.run("record", "--wall", "-o", "wall.pb.gz", "--", command.python, PHASES, "first:0.1")
    said = command.run("report", "after", "wall.pb.gz", status=1).err
    assert "has CPU time, but wall.pb.gz has elapsed time" in said


@pytest.mark.parametrize(
    "flags, remedy",
    [
        ([], "name it with -o"),
        (["-o", "out.svg"], "name a folder"),
        (["-o", "out", "--perf-arg=-s"], "leave out"),
    ],
)
def test_what_cannot_work_is_refused_before_the_program_runs(lab, command, flags, remedy):
    assert remedy in command.run("record", "--every", 1, *flags, "--", "touch", "ran", status=1).err
    assert not (lab.folder / "ran").exists()
