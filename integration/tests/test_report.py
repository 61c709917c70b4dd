"""`perftramp report` takes any recording, and says when a profile misleads."""

import gzip
import os
import random
import re
import shutil
import stat
from pathlib import Path

import pytest
from support.command import THROUGH_PERF, Command, ordinary_user, path_with_perf, warnings
from support.formats import functions, read_folded, weight_under
from support.lab import DEEP, FRAME_POINTERS, JITDUMP, MAP, NO_IMAGE, Setup
from support.machine import ON_ONE_CPU, PROGRAMS, need, provisioned
from support.matrix import PERF_BUILDS, by_default
from support.perf import CPU_CLOCK, Perf

CHAIN = ["<module>", "Cart.total", "Cart.prices", "outer", "outer.<locals>.inner", "leaf"]
MIXED_WITHOUT_STACKS = Setup("plain", settings={"PERFTRAMP_MODE": "mixed"}, record=())


def stock(command, setup, *flags, program=None, env=None, build="system"):
    """Record into perf.data with perf alone."""
    perf = [Perf(command.lab, build).program, "record", "--no-bpf-event", "-o", "perf.data"]
    program = program or [command.python, PROGRAMS / "chain.py"]
    words = [*perf, *(flags or CPU_CLOCK), *setup.record, "--", *program]
    done = command.lab.run(*words, env={**setup.env, **(env or {})})
    data = command.lab.folder / "perf.data"
    if data.is_file():
        pids = re.findall(rb"/(?:jit|perftramp)-(\d+)[-.]", data.read_bytes())
        command.lab.pids.update(map(int, pids))
    return done


@pytest.mark.parametrize("build", by_default("system", among=PERF_BUILDS))
@pytest.mark.parametrize("setup", [MAP, JITDUMP, DEEP, FRAME_POINTERS])
def test_a_stock_recording_is_read_and_left_as_it_was(lab, setup, build):
    command = Command(lab, "frame-pointers" if setup is FRAME_POINTERS else "3.9")
    stock(command, setup, build=build, env={"PERFTRAMP_DIR": None} if build == "libdw" else None)
    before = (lab.folder / "perf.data").read_bytes(), os.listdir(lab.files)
    done, stacks = command.report("--python-only", env=path_with_perf(lab, build))
    assert weight_under(stacks, *CHAIN) > 120
    assert warnings(done) == ""
    assert ((lab.folder / "perf.data").read_bytes(), os.listdir(lab.files)) == before


@pytest.mark.parametrize(
    "flags",
    [
        ["-z", *CPU_CLOCK],
        ["-e", "cpu-clock", "-c", 1000000],
        ["--threads", *CPU_CLOCK],
        ["--buildid-mmap", *CPU_CLOCK],
    ],
)
def test_other_kinds_of_recording_are_read(lab, command, flags):
    stock(command, DEEP, *flags)
    command.remove_maps_after_test()
    done, stacks = command.report("--python-only")
    assert weight_under(stacks, *CHAIN) > 120
    seconds = float(re.search(r"([\d.]+) s of CPU time", done.err)[1])
    assert seconds == pytest.approx(sum(stacks.values()) / 1000, abs=0.01)


def test_a_map_alone_in_another_users_recording(lab):
    command = Command(lab, "frame-pointers")
    stock(command, NO_IMAGE)
    if os.geteuid() == 0:
        os.chown(lab.folder / "perf.data", 12345, 12345)
    assert weight_under(command.report("--python-only")[1], *CHAIN) > 120


def test_without_stacks_the_table_is_one_list_of_the_functions_that_ran(command):
    stock(command, MIXED_WITHOUT_STACKS)
    table = command.run("report").out
    *rows, python = re.findall(r"^ *([\d.]+)%  (.*)", table, re.M)
    assert "\n  self  function\n" in table and "(thread)" not in table
    # On some processors the list's iterator takes as long as the evaluator.
    assert any(name.startswith("_PyEval_EvalFrameDefault (") for _, name in rows[:2])
    assert sum(float(share) for share, _ in rows) == pytest.approx(100, abs=3)
    assert python[1] == "in Python functions' own bytecode" and float(python[0]) < 5


def test_events_are_not_mixed(command):
    events = ["-e", "cpu-clock/freq=999/", "-e", "page-faults/period=10/"]
    stock(command, DEEP, *events, program=command.profiled("faults"))
    done, stacks = command.report()
    assert "--event" in done.err and weight_under(stacks, "touch") < 100
    _, stacks = command.report("--event", "page-faults")
    assert weight_under(stacks, "touch") == pytest.approx(500, abs=40)
    assert "it has: cpu-clock" in command.run("report", "-e", "cycles", status=1).err


def test_cut_stacks_are_reported_and_the_remedy_works(command):
    done, stacks = command.record(command.profiled("deep"), "--mode", "mixed", THROUGH_PERF)
    assert re.search(r"\d+% of the stacks are cut short.*--mode deep", warnings(done))
    assert weight_under(stacks, "[missing callers]") >= weight_under(stacks, "leaf") > 40

    _, stacks = command.record(command.profiled("deep"), "--mode", "deep", THROUGH_PERF)
    assert weight_under(stacks, "<module>", "deep") > 240


def follow_advice(command, advice, program):
    """Record with perf alone, with the variables and flags in the first remedy of `advice`."""
    remedy = re.search(r"record with (.*?)(, or |$)", advice, re.M)[1]
    variables = dict(re.findall(r"\b([A-Z_]+)=(\w+)", remedy))
    flags = re.findall(r"--call-graph[= ][\w,]*\w", remedy)
    stock(command, Setup("advised", record=" ".join(flags).split()), program=program, env=variables)
    return command.report("--python-only")


def test_the_advice_for_a_small_stack_copy_is_the_usual_command(command):
    program = command.profiled("deep_with_large_frame")
    stock(command, Setup("automatic", record=("--call-graph", "dwarf,2048")), program=program)
    advice = warnings(command.report()[0])
    assert re.search(r"cut short.*record with --call-graph dwarf( |$)", advice, re.M)
    done, stacks = follow_advice(command, advice, program)
    assert weight_under(stacks, "<module>", "deep_with_large_frame") > 200
    assert warnings(done) == ""


def test_the_advice_for_deep_mode_turns_a_jitdump_off(command):
    program = command.profiled("deep")
    stock(command, JITDUMP, program=program)
    advice = warnings(command.report()[0])
    assert re.search("cut short.*PYTHON_PERF_JIT_SUPPORT=0", advice)
    done, stacks = follow_advice(command, advice, program)
    assert weight_under(stacks, "<module>", "deep") > 200 and warnings(done) == ""


def test_an_interpreter_with_its_own_support_is_not_advised_a_mode(lab, command):
    lab.variables["PERFTRAMP_BUILTIN"] = "1"
    program = [provisioned("python/3.13"), PROGRAMS / "profiled.py", "deep"]
    done, _ = command.record(program, THROUGH_PERF, "--perf-arg=--call-graph=dwarf,512")
    assert "--mode" not in warnings(done)
    assert re.search(r"cut short.*--perf-arg=--call-graph=dwarf,65528", warnings(done))


def test_the_advice_for_an_ordinary_users_call_graph_works():
    with ordinary_user() as (command, as_user):
        record = ["perf", "record", "--no-bpf-event", "-o", "perf.data", *CPU_CLOCK]
        program, env = [command.python, "programs/chain.py"], MIXED_WITHOUT_STACKS.env
        command.lab.run(*record, *program, env=env, **as_user)
        command.remove_maps_after_test()
        advice = warnings(command.report(**as_user)[0])
        flags = re.search(r"no stacks.*?(--call-graph.*?), or", advice)[1].split()
        command.lab.run(*record, *flags, *program, env=env, **as_user)
        command.remove_maps_after_test()
        assert weight_under(command.report("--python-only", **as_user)[1], *CHAIN) > 80


def test_without_stacks_python_only_says_what_the_other_time_is(command):
    flags = ["--mode=flat", "--python-only", "-f", "table"]
    table = command.run("record", *flags, "--", *command.profiled("in_kernel")).out
    assert "(thread)" not in table and "%  leaf (" in table and "%  [native code]\n" in table
    assert os.geteuid() or "%  [kernel code]\n" in table


@pytest.mark.long
def test_time_is_whole_when_the_timer_cannot_keep_up(lab):
    """At this rate a busy machine misses ticks, which a recent kernel adds to the next sample."""
    command = Command(lab, "frame-pointers")
    stock(command, FRAME_POINTERS, "-e", "cpu-clock", "-F", 50000)
    limit = int(Path("/proc/sys/kernel/perf_event_max_sample_rate").read_text())
    need(limit >= 50000, "a kernel that allows 50,000 samples a second")
    periods = lab.run("perf", "script", "-i", "perf.data", "-G", "-F", "period").out.split()
    _, stacks = command.report()
    assert sum(stacks.values()) == pytest.approx(sum(map(int, periods)) / 20000, rel=0.01)


@pytest.mark.parametrize("flags", [[], [THROUGH_PERF]], ids=["own", "perf"])
def test_lost_samples_are_reported(command, flags):
    program = command.profiled("stall_recorder")
    done, _ = command.record(program, "--perf-arg=--mmap-pages=32", *flags)
    assert int(re.search(r"lost (\d+) samples.*lower the rate", warnings(done))[1]) > 400


@pytest.mark.parametrize(
    "setup, env, words",
    [
        (MAP, {"PYTHONPERFSUPPORT": "0"}, "no Python frames; record with PYTHONPERFSUPPORT=1"),
        (MIXED_WITHOUT_STACKS, {}, "no stacks.*--call-graph dwarf.*PERFTRAMP_MODE=flat"),
        (DEEP, {"PERFTRAMP_MAX_NODES": "4"}, "<more callers>.*PERFTRAMP_MAX_NODES"),
        (DEEP, {"PERFTRAMP_MAX_NAMES": "4"}, "<too many names>.*PERFTRAMP_MAX_NAMES"),
    ],
)
def test_missing_python_frames_are_explained(command, setup, env, words):
    stock(command, setup, env=env)
    done, stacks = command.report()
    assert re.search(words, warnings(done))
    assert sum(stacks.values()) > 120


def test_a_jitdump_needs_no_special_clock(command):
    stock(command, Setup("no clock", "perf_jit"))
    assert weight_under(command.report("--python-only")[1], *CHAIN) > 120


def smallest_with_contents(paths):
    """One call tree has only its header, and only perf reads it."""
    sizes = {path: path.stat().st_size for path in paths}
    return min((path for path in sizes if sizes[path] > 16), key=sizes.get)


@pytest.mark.parametrize("setup, pattern", [(DEEP, "*.tree"), (DEEP, "*.so"), (JITDUMP, "*.dump")])
def test_a_file_that_is_gone_is_named(lab, command, setup, pattern):
    stock(command, setup)
    gone = smallest_with_contents(lab.files.glob(pattern))
    gone.unlink()
    said = warnings(command.report()[0])
    assert re.search(f"missing or unreadable: {gone};.*before `perftramp clean`", said)
    assert gone.name in command.folded.read_text()


@pytest.mark.parametrize("damage", ["cut off", "zeros", "cycles", "noise"])
def test_a_damaged_tree_gives_the_callers_that_can_be_read(lab, command, damage):
    stock(command, DEEP)
    tree = smallest_with_contents(lab.files.glob("*.tree"))
    whole = tree.read_bytes()
    nodes = [whole[start : start + 16] for start in range(0, len(whole), 16)]
    newest = max(node[8:][::-1] for node in nodes[1:])[::-1]
    content = {
        "cut off": whole[:32],
        "zeros": nodes[0] + bytes(len(whole) - 16),
        "cycles": nodes[0] + b"".join(node[:8] + newest for node in nodes[1:]),
        "noise": nodes[0] + random.Random(1).randbytes(len(whole) - 16),
    }
    tree.write_bytes(content[damage])
    done, stacks = command.report()
    assert f"damaged, or is not for this kind of machine: {tree}" in warnings(done)
    assert weight_under(stacks, "leaf") > 120


def test_a_damaged_recording_gives_the_samples_that_can_be_read(lab, command):
    # perf writes one CPU's records after another's, so early mappings could be in the lost part.
    stock(command, DEEP, program=[*ON_ONE_CPU, command.python, PROGRAMS / "chain.py"])
    whole = (lab.folder / "perf.data").read_bytes()
    late = len(whole) * 3 // 4
    for content, words in [
        (whole[:late], "its end is cut off"),
        (whole[:48] + bytes(8) + whole[56:late], "its recorder .* was killed"),
        (whole[:late] + bytes(20000) + whole[late + 20000 :], "there is no valid record"),
    ]:
        (lab.folder / "bad.data").write_bytes(content)
        done, stacks = command.report("bad.data", "--python-only")
        assert re.search(f"bad.data is damaged: {words}", warnings(done))
        assert weight_under(stacks, *CHAIN) > 50


def test_a_file_with_no_readable_sample_is_an_error_and_the_old_result_stays(lab, command):
    stock(command, DEEP)
    whole = (lab.folder / "perf.data").read_bytes()
    command.folded.write_text("old")
    for content, words in [
        (b"", "it is empty"),
        (b"print('hello')\n" * 20, "it is not a perf recording"),
        (whole[:50], "damaged: its end is cut off"),
        (whole[:600], "damaged: its end is cut off"),
        (whole[:16] + b"\xff" * 24 + whole[40:], "damaged: its list of events"),
        (gzip.compress(b"hello"), "it is not a perf recording"),
        (gzip.compress(b"\0hello"), "damaged: "),
        (Path("/bin/sh").read_bytes(), "it is a program or a library"),
    ]:
        (lab.folder / "bad.data").write_bytes(content)
        assert re.search(
            words, command.run("report", "bad.data", "-o", command.folded, status=1).err
        )
    assert "No such file" in command.run("report", "gone", "-o", command.folded, status=1).err
    assert command.folded.read_text() == "old"
    assert "overwritten" in command.run("report", "-f", "svg", "-o", "./perf.data", status=1).err
    assert (lab.folder / "perf.data").read_bytes() == whole


@pytest.mark.parametrize("build", by_default("system", among=PERF_BUILDS))
@pytest.mark.parametrize(
    "route", [">perf.data", "| perf inject -b -o perf.data", '| "$0" report - -o out.folded']
)
def test_what_perf_writes_to_a_pipe_is_read(lab, command, route, build):
    record = f"perf record --no-bpf-event {' '.join([*CPU_CLOCK, *DEEP.record])} -o -"
    program = ["env", command.python, PROGRAMS / "chain.py"]
    env = {**DEEP.env, **path_with_perf(lab, build)}
    done = lab.run("sh", "-c", f'{record} "$@" {route}', command.program, *program, env=env)
    command.remove_maps_after_test()
    done = done if command.folded.exists() else command.report()[0]
    assert weight_under(read_folded(command.folded), *CHAIN[-2:]) > 120 and warnings(done) == ""


def test_a_recording_with_an_injected_jitdump_is_read(lab, command, perf):
    perf.record(JITDUMP, command.python, PROGRAMS / "chain.py")
    done, stacks = command.report(perf.data, "--python-only")
    assert weight_under(stacks, *CHAIN) > 120 and warnings(done) == ""


def test_a_result_is_written_through_a_link_and_keeps_its_permissions(lab, command):
    stock(command, DEEP)
    target = lab.folder / "private"
    target.touch(0o600)
    command.folded.symlink_to(target)
    _, stacks = command.report("--python-only")
    assert functions(max(stacks, key=stacks.get)) == CHAIN
    assert command.folded.is_symlink() and stat.S_IMODE(target.stat().st_mode) == 0o600


def test_the_users_perfconfig_does_not_reverse_the_stacks(lab, command):
    (lab.folder / ".perfconfig").write_text("[call-graph]\n\torder = caller\n")
    program = [command.python, PROGRAMS / "chain.py"]
    _, stacks = command.record(program, "--python-only", THROUGH_PERF)
    assert functions(max(stacks, key=stacks.get)) == CHAIN


def test_the_build_id_cache_that_perfconfig_names_is_still_used(lab, command):
    (lab.folder / ".perfconfig").write_text(f"[buildid]\n\tdir = {lab.folder}/cache\n")
    program = lab.folder / "python"
    shutil.copy(provisioned("python/frame-pointers"), program)
    stock(command, Setup("plain", record=()), program=[program, PROGRAMS / "chain.py"])
    program.unlink()
    assert "_PyEval_EvalFrameDefault" in command.run("report").out


def test_an_event_without_samples_is_passed_over(command):
    stock(command, DEEP, "-e", "alignment-faults", "-e", "cpu-clock", "-F", 999)
    done, stacks = command.report("--python-only")
    assert weight_under(stacks, *CHAIN) > 120 and "alignment-faults has no samples" in done.err
    said = command.run("report", "--event", "alignment-faults", status=1).err
    assert "name one that has some: cpu-clock" in said


def test_events_that_differ_only_in_a_modifier_are_not_added_together(lab, command):
    record = ["perf", "record", "-e", "cpu-clock", "-e", "cpu-clock:u", "-F", 999, "--"]
    lab.run(*record[:2], "-o", "perf.data", *record[2:], *command.profiled("deep"))
    (done, both), (_, user) = command.report(), command.report("--event", "cpu-clock:u")
    assert both.total() < 1.5 * user.total() and "the others: cpu-clock:u" in done.err
