"""`perftramp diff` says what has changed between two profiles, and what is only noise."""

import itertools
import os
import re
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from support.clocks import clock_comparison
from support.command import Command, ordinary_user
from support.formats import SVG, read_folded, weight_under
from support.machine import PROGRAMS, need

PROGRAM = PROGRAMS / "my_code.py"


def rows(table):
    """Return each function's name, its change in seconds, and how that is marked."""
    found = re.findall(r"^ *([-+][\d.]+) s .*%  (noise {5}|same share| {10})  (\S+)", table, re.M)
    assert found, table
    return [(name, float(change), mark.strip()) for change, mark, name in found]


def save_folded(lab, name, stacks):
    (lab.folder / name).write_text("".join(f"{stack} {count}\n" for stack, count in stacks.items()))


@pytest.mark.compares_clocks
def test_the_function_that_does_more_is_first_although_everything_has_moved(lab):
    for folder, version, work, first_lines in ("old", "3.9", 1, ""), ("new/src", "3.13", 4, "\n\n"):
        (lab.folder / folder).mkdir(parents=True)
        (lab.folder / folder / "app.py").write_text(first_lines + PROGRAM.read_text())
        command = Command(lab, version)
        program = [command.python, lab.folder / folder / "app.py", work]
        command.run(
            "record", "--lines", "-o", f"{work}.pb.gz", "-o", f"{work}.folded", "--", *program
        )
    first, *others = rows(command.run("diff", "1.pb.gz", "4.pb.gz", "--my-code").out)
    with clock_comparison():
        assert first == ("count", pytest.approx(0.3, abs=0.04), "")
        assert {mark for _, _, mark in others} <= {"noise"}
    for before in "1.pb.gz", "1.folded":
        table = command.run("diff", before, "4.pb.gz").out
        assert table.count("Fraction.__new__ (") == 1
        with clock_comparison():
            assert rows(table)[0][0] == "count"
    assert "--my-code=" in command.run("diff", "1.folded", "4.pb.gz", "--my-code", status=2).err
    said = command.run("diff", "1.pb.gz", "4.pb.gz", "--fail-above", 20, status=1).err
    before, after = (read_folded(lab.folder / f"{work}.folded") for work in (1, 4))
    growth = (weight_under(after, "count") - weight_under(before, "count")) / before.total()
    percent = float(re.search(r"count \(.* has grown by ([\d.]+)%", said)[1])
    with clock_comparison():
        assert percent == pytest.approx(100 * growth, abs=3)
    command.run("diff", "1.pb.gz", "4.pb.gz", "--fail-above", 100)
    command.run("diff", "4.pb.gz", "1.pb.gz", "--fail-above", 50, "-o", "out.svg")
    groups = ElementTree.parse(lab.folder / "out.svg").iter(f"{SVG}g")
    fills = {it[0].text.split()[0]: it.find(f"{SVG}rect").get("fill") for it in groups}
    assert fills["count"] != fills["add_fractions"]


def test_twenty_pairs_of_identical_runs_raise_no_alarm(command):
    """The program does a fixed amount of work, so its time varies with the machine."""
    program = "def a(): sum(range(N))\ndef b(): sum(range(2 * N))\ndef c(): sum(range(3 * N))\n"
    # The rounds have one length, so they must not keep in step with the samples.
    program += "N = 20000\nfor _ in range(80): a(); b(); c()"
    for run in range(7):
        command.run("record", "-o", f"{run}.pb.gz", "--", command.python, "-c", program)
    for before, after in itertools.combinations(range(7), 2):
        table = command.run("diff", f"{before}.pb.gz", f"{after}.pb.gz").out
        # If all changes are small, the only row is their sum.
        changes = re.findall(r"^ *[-+][\d.]+ s .*", table, re.M)
        assert changes and all(re.search("  (noise|same share)  ", it) for it in changes), table


def test_noise_does_not_fail_a_job(lab, command):
    for name, one, other in ("old", 500, 500), ("noisy", 620, 560), ("slow", 1000, 1000):
        save_folded(lab, name, {"main (a.py);one (a.py)": one, "main (a.py);other (a.py)": other})
    said = command.run("diff", "old", "noisy", "--fail-above", 1).err
    assert re.search("total has grown by 18.0%.* cannot be told from .* a slower machine", said)
    assert "grown" not in command.run("diff", "old", "noisy", "--fail-above", 20).err
    done = command.run("diff", "old", "slow", "--fail-above", 1, status=1)
    assert "the whole profile has grown by 100.0%" in done.err and "same share" in done.out


def test_files_are_paired_beside_a_shared_one_and_namesakes_stay_apart(lab, command):
    for side, counts in ("old", [100, 500, 100]), ("new", [100, 100, 500]):
        files = ["/opt/run.py", f"/{side}/a/api/views.py", f"/{side}/b/api/views.py"]
        save_folded(lab, side, {f"main (/opt/run.py);get ({f})": n for f, n in zip(files, counts)})
    changes = re.findall(r"^ +([-+]\d+) .* get \(", command.run("diff", "old", "new").out, re.M)
    assert changes == ["-400", "+400"]


def test_what_cannot_be_compared_is_refused_with_the_reason(command):
    for name, flags in ("cpu", []), ("wall", ["--wall"]), ("faults", ["-e", "page-faults"]):
        command.run("record", *flags, "-o", f"{name}.pb.gz", "--", *command.profiled("deep"))
    for arguments, reason in [
        (["wall.pb.gz"], "has CPU time .* the second elapsed time"),
        (["faults.pb.gz"], "the second page-faults events"),
        (["cpu.pb.gz", "-o", "out.folded"], r"\.md, \.txt, \.svg or \.html"),
        (["cpu.pb.gz", "-f", "table", "-o", "cpu.pb.gz"], "would be overwritten"),
    ]:
        assert re.search(reason, command.run("diff", "cpu.pb.gz", *arguments, status=2).err)


def test_a_process_must_be_chosen_in_both_profiles(command):
    for name in "old.pb.gz", "new.pb.gz":
        program = "import os; print(os.getpid()); sum(range(3000000))"
        pid = command.run("record", "-o", name, "--", command.python, "-c", program).out.strip()
    done = command.run("diff", "old.pb.gz", "new.pb.gz", "--process", pid, status=2)
    assert "nothing of the earlier profile" in done.err


def test_a_filtered_profile_is_compared_only_under_the_same_filter(command):
    command.run("record", "-o", "all.pb.gz", "--", command.python, PROGRAM)
    command.run("report", "all.pb.gz", "--my-code", "-o", "mine.pb.gz")
    compare = ["diff", "all.pb.gz", "mine.pb.gz", "--fail-above", 0]
    assert "saved with --my-code" in command.run(*compare, status=2).err
    assert "+0.0%, within noise" in command.run(*compare, "--my-code").out


def test_small_real_changes_add_up_and_a_new_function_has_no_percentage(lab, command):
    for name, count in ("old", 10_000), ("new", 14_000):
        stacks = {f"main (a.py);{it} (a.py)": count for it in ["one", "two", "three"]}
        rest = {"main (a.py)": 70_000, f"main (a.py);in_{name} (a.py)": 50}
        save_folded(lab, name, {**stacks, **rest})
    assert (
        "whole profile has grown by 12.0%"
        in command.run("diff", "old", "new", "--fail-above", 5, status=1).err
    )
    assert "samples: all new" in command.run("diff", "old", "new", "--focus", "in_new").out


def test_a_profile_with_the_hook_says_so_and_is_not_compared_with_another_in_silence(lab, command):
    program = [command.python, PROGRAMS / "shares.py", 0.3]
    hooked, _ = command.record_and_keep(program, "-o", "hook.pb.gz")
    without_perf_events = [sys.executable, PROGRAMS / "forbid_perf_events.py", command.program]
    plain = lab.run(*without_perf_events, "record", "-o", "plain.pb.gz", "--", *program)
    assert "calls are overstated" in hooked.err and "overstated" not in plain.err

    for file in "hook.pb.gz", "perf.data":
        assert command.run("report", file).out.count("calls are overstated") == 1
        assert "warning: only the earlier profile" in command.run("diff", file, "plain.pb.gz").err
    assert "only the" not in command.run("diff", "hook.pb.gz", "perf.data").err


def test_a_renamed_function_and_a_moved_one_fail_no_job(lab, command):
    loop = "    end = time.process_time() + 0.2\n"
    loop += "    while time.process_time() < end: sum(range(9999))\n"
    versions = {
        "old": (f"def parse():\n{loop}def clean():\n{loop}parse(); clean()", ""),
        "new": (
            f"from text import clean\ndef read():\n{loop}read(); clean()",
            f"def clean():\n{loop}",
        ),
    }
    for name, sources in versions.items():
        for file, source in zip(["app.py", "text.py"], sources):
            (lab.folder / file).write_text(f"import time\n{source}\n")
        command.run("record", "-o", f"{name}.pb.gz", "--", command.python, "app.py")
    done = command.run("diff", "old.pb.gz", "new.pb.gz", "--fail-above", 5)
    assert "read (app.py), in place of parse (app.py)" in done.out
    assert "clean (text.py), in place of clean (app.py)" in done.out


def test_markdown_is_written_also_when_the_job_fails(lab, command):
    save_folded(lab, "old", {"main (a.py);<lambda> (a.py)": 100, "main (a.py)": 900})
    save_folded(lab, "new", {"main (a.py);<lambda> (a.py)": 600, "main (a.py)": 900})
    command.run("diff", "old", "new", "-o", "out.md", "--fail-above", 5, status=1)
    row = "| `<lambda> (a.py)` | +500 | +500 | 100 | 600 | 10.0% → 40.0% |  |"
    assert row in (lab.folder / "out.md").read_text(encoding="utf-8").splitlines()
    assert "only `perftramp diff`" in command.run("report", "old", "-o", "x.md", status=1).err


@pytest.mark.compares_clocks
@pytest.mark.parametrize("flags", [[], pytest.param(["--wall"], marks=pytest.mark.long)])
def test_root_and_an_ordinary_user_record_the_same_program_alike(flags):
    need(os.geteuid() == 0, "root")
    paranoia = Path("/proc/sys/kernel/perf_event_paranoid").read_text()
    need(int(paranoia) == 2, "perf_event_paranoid at 2")
    program = """import os, time
def copy():
    zero, buffer, end = open("/dev/zero", "rb", 0), bytearray(1 << 22), time.process_time() + 0.4
    while time.process_time() < end: zero.readinto(buffer)
copy(); sum(range(5000000))"""
    with ordinary_user() as (command, as_user):
        for name, options in ("user.pb.gz", as_user), ("root.pb.gz", {}):
            command.run(
                "record", *flags, "-o", name, "--", command.python, "-c", program, **options
            )
        for view in [], ["--python-only"]:
            table = command.run("diff", "user.pb.gz", "root.pb.gz", *view, "--lines").out
            assert re.search("note: after: .* in the kernel is (left out|shown without)", table)
            changes = re.findall(r"^ *([-+][\d.]+) s .* copy \(", table, re.M)
            with clock_comparison():
                assert all(abs(float(change)) < 0.2 for change in changes), table
