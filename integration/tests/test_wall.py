"""`record --wall` weighs every thread by elapsed time, and says what it was waiting for."""

import json
import os
import re
import sys
from collections import Counter

import pytest
from support.clocks import clock_comparison
from support.command import DEFAULT_RATE, WITH_HOOK, Command, ordinary_user, perftramp, warnings
from support.dump import PAUSED, state_of, wait_for_threads
from support.formats import firefox_samples, functions, read_folded, weight_through, weight_under
from support.machine import ON_ONE_CPU, PROGRAMS
from support.matrix import FREE_THREADED, VERSIONS, by_default
from support.preload import base_python

WAITERS = PROGRAMS / "waiters.py"
WITH_GIL = [version for version in VERSIONS if version not in FREE_THREADED]
WITHOUT_PERF_EVENTS = [sys.executable, PROGRAMS / "forbid_perf_events.py"]


def seconds_by_thread_and_reason(speedscope):
    file, found = json.loads(speedscope), {}
    for profile in file["profiles"]:
        seconds = found.setdefault(profile["name"].split(" (process")[0], Counter())
        for stack, weight in zip(profile["samples"], profile["weights"]):
            reason = re.fullmatch(r"\[waiting: (.*)\]", file["shared"]["frames"][stack[-1]]["name"])
            seconds[reason[1] if reason else "running"] += weight / 1e9
    return found


def assert_five_threads_add_up(command, program, has_gil=True, prefix=(), **options):
    flags = ["--wall", "-o", "out.speedscope.json", "-o", "out.txt", "-o", command.folded]
    record = [*prefix, command.program, "record", *flags, "--", command.python, program, "five"]
    done = command.lab.run(*record, **options)
    found = seconds_by_thread_and_reason((command.lab.folder / "out.speedscope.json").read_text())
    reasons = {"sleeper": "sleep", "lock_waiter": "lock", "reader": "I/O"}
    for name, real in json.loads(done.out).items():
        lifetime, seconds = real["lifetime"], found[name]
        with clock_comparison():
            assert seconds.total() == pytest.approx(lifetime, rel=0.05), (name, seconds)
        expected = {"running": real["running"], "CPU": real["CPU"]}
        blocked = lifetime - real["running"] - real["CPU"]
        waited = real["result"] if name == "reader" else 1.2
        expected.update({reasons[name]: waited} if name in reasons else {"GIL": blocked * has_gil})
        shown = {reason: seconds[reason] for reason in expected}
        with clock_comparison():
            assert shown == pytest.approx(expected, abs=0.05 * lifetime), (name, seconds)
    return done


@pytest.mark.parametrize("version", by_default("3.6", "3.9", "3.12", "3.15", among=WITH_GIL))
@pytest.mark.compares_clocks
def test_each_threads_time_and_reasons_add_up(lab, version):
    command = Command(lab, version)
    assert warnings(assert_five_threads_add_up(command, WAITERS)) == ""
    line = WAITERS.read_text().splitlines().index("    time.sleep(SECONDS)") + 1
    stacks = read_folded(command.folded)
    stack = max((it for it in stacks if it[-1] == "[waiting: sleep]"), key=stacks.get)
    assert "Thread.run run.<locals>.measure sleeper" in " ".join(functions(stack))
    native = stack[[it.endswith(f"waiters.py:{line})") for it in stack].index(True) + 1 : -1]
    assert any(re.match(r"\S*(sleep|select)\S* \(libc", label) for label in native), stack
    table = (lab.folder / "out.txt").read_text()
    assert re.search(r"running +GIL +lock +sleep +I/O", table)
    assert re.search(r"it was held by:\n\n *[\d.]+%  spinner \(\S+\) in (one|two)\n", table), table


@pytest.mark.parametrize("version", by_default("3.14t", among=FREE_THREADED))
@pytest.mark.compares_clocks
def test_no_thread_waits_for_the_gil_of_a_free_threaded_build(lab, version):
    assert_five_threads_add_up(Command(lab, version), WAITERS, has_gil=False)


@pytest.mark.compares_clocks
def test_an_ordinary_users_times_add_up():
    with ordinary_user() as (command, as_user):
        assert warnings(assert_five_threads_add_up(command, "programs/waiters.py", **as_user)) == ""


@pytest.mark.compares_clocks
def test_many_short_waits_add_up(lab, command):
    flags = ["--wall", "-f", "speedscope", "-o", "out.json"]
    real = json.loads(command.run("record", *flags, "--", command.python, WAITERS, "brief").out)
    seconds = seconds_by_thread_and_reason((lab.folder / "out.json").read_text())["brief"]
    with clock_comparison():
        assert seconds.total() == pytest.approx(real["brief"]["lifetime"], rel=0.05)
    waits = real["brief"]["result"]
    share = waits["sleep"] / sum(waits.values())
    with clock_comparison():
        assert seconds["sleep"] / (seconds["sleep"] + seconds["I/O"]) == pytest.approx(
            share, abs=0.07
        )


@pytest.mark.compares_clocks
def test_threads_that_were_waiting_before_the_recording_are_included(lab, version):
    process = lab.start(base_python(version), WAITERS, "deadlock")
    process.read_line()
    flags = ["--wall", "-d", 0.3, "-o", "out.folded", "-o", "out.firefox.json"]
    assert warnings(lab.run(perftramp(), "record", "-p", process.pid, *flags)) == ""
    stacks = read_folded(lab.folder / "out.folded")
    with clock_comparison():
        assert (
            weight_through(stacks, "Thread.run", "take_both", "[waiting: lock]")
            >= 0.57 * DEFAULT_RATE
        )
        assert (
            weight_through(stacks, "deadlock", "Service.hang", "[waiting: I/O]")
            >= 0.285 * DEFAULT_RATE
        )
    file = json.loads((lab.folder / "out.firefox.json").read_text())
    assert "[waiting: lock]" in [category["name"] for category in file["meta"]["categories"]]
    (thread,) = [it for it in file["threads"] if it["name"] == "forwards"]
    assert {stack[-1] for _, stack, _ in firefox_samples(thread)} == {"[waiting: lock]"}


def test_running_time_keeps_its_native_frames_and_the_file_is_read_back(lab, command):
    _, stacks = command.record(command.profiled("in_kernel"), "--wall", "-o", "out.pb.gz")
    assert any("read" in label and ".so" in label for stack in stacks for label in stack)
    assert "of elapsed time in all threads" in command.run("report", "out.pb.gz").out


@pytest.mark.compares_clocks
def test_a_recording_that_was_mostly_waiting_names_the_option(command):
    program = [command.python, "-c", "import time; time.sleep(1.5)"]
    done, _ = command.record(program, "-o", "out.pb.gz")
    with clock_comparison():
        assert re.search(r"mostly waiting.*--wall", done.err)
    reported = command.run("report", "out.pb.gz")
    assert (reported.out + reported.err).count("mostly waiting") == 1


def test_a_program_that_waits_only_for_a_cpu_is_not_said_to_be_waiting(lab, command):
    for _ in range(4):
        lab.start(*ON_ONE_CPU, "sh", "-c", "while :; do :; done")
    busy = [*ON_ONE_CPU, command.python, "-c", "import time\nwhile time.process_time() < 0.3: pass"]
    # The shell itself only waits for its child.
    done, _ = command.record(["sh", "-c", '"$@"; true', "sh", *busy])
    assert "mostly waiting" not in done.err


@pytest.mark.compares_clocks
def test_without_perf_events_stacks_are_read_from_memory(lab, python):
    record = [perftramp(), "record", "-o", "out.folded", "--", python, PROGRAMS / "shares.py", 1]
    (warning,) = warnings(lab.run(*WITHOUT_PERF_EVENTS, *record)).split("\n")
    assert re.search("no native or kernel frames.*--cap-add PERFMON", warning)
    stacks = read_folded(lab.folder / "out.folded")
    weights = [weight_under(stacks, "<module>", "main", it, "spin") for it in ["medium", "large"]]
    with clock_comparison():
        assert weights == pytest.approx([60, 120], abs=12)
    assert not list(lab.files.iterdir())


@pytest.mark.compares_clocks
def test_without_perf_events_waits_add_up(command):
    assert_five_threads_add_up(command, WAITERS, prefix=WITHOUT_PERF_EVENTS)


@pytest.mark.parametrize("flag", ["--mode=flat", "--event=page-faults", "--dry-run"])
def test_an_option_that_contradicts_it_is_refused(command, flag):
    said = command.run("record", "--wall", flag, "--", "true", status=1).err
    assert f"leave out {flag.split('=')[0]}" in said


@pytest.mark.compares_clocks
def test_a_wait_for_a_cpu_belongs_to_the_function_that_was_interrupted(command):
    done, stacks = command.record([command.python, WAITERS, "alternating"], "--wall")
    real, found = json.loads(done.out), [weight_under(stacks, it) for it in ["compute", "nap"]]
    with clock_comparison():
        assert found[0] / sum(found) == pytest.approx(
            real["compute"] / sum(real.values()), abs=0.07
        )


@pytest.mark.compares_clocks
def test_without_perf_events_a_function_that_sleeps_gets_little_cpu_time(lab, python):
    record = [perftramp(), "record", "-o", "out.folded", "--", python, WAITERS, "alternating"]
    lab.run(*WITHOUT_PERF_EVENTS, *record)
    stacks = read_folded(lab.folder / "out.folded")
    with clock_comparison():
        assert weight_under(stacks, "nap") < 0.15 * weight_under(stacks, "compute")


@pytest.mark.compares_clocks
@pytest.mark.parametrize("recorder_shares_cpu", [False, True])
def test_without_perf_events_a_thread_that_has_woken_but_not_run_is_not_charged(
    lab, command, recorder_shares_cpu
):
    cpus = sorted(os.sched_getaffinity(0))
    on_shared_cpu = ["taskset", "--cpu-list", cpus[-1]]
    for _ in range(2):
        lab.start(*on_shared_cpu, "sh", "-c", "while :; do :; done")
    on_recorders_cpu = on_shared_cpu if recorder_shares_cpu else ["taskset", "--cpu-list", cpus[0]]
    record = [*on_recorders_cpu, *WITHOUT_PERF_EVENTS, command.program, "record"]
    program = [*on_shared_cpu, command.python, PROGRAMS / "bursts.py"]
    lab.run(*record, "-o", command.folded, "--", *program)
    stacks = read_folded(command.folded)
    with clock_comparison():
        assert weight_under(stacks, "nap") < 0.15 * stacks.total()
        assert weight_under(stacks, "work") > 0.6 * stacks.total()


@pytest.mark.compares_clocks
def test_a_sleep_keeps_its_length_on_a_busy_cpu(lab, command):
    for _ in range(8):
        lab.start(*ON_ONE_CPU, "sh", "-c", "while :; do :; done")
    record = [*ON_ONE_CPU, command.program, "record", "--wall", "-o", command.folded, "--"]
    real = lab.run(*record, command.python, WAITERS, "compute_then_sleep").result
    asleep = weight_under(read_folded(command.folded), "[waiting: sleep]") / DEFAULT_RATE
    with clock_comparison():
        assert asleep == pytest.approx(0.5, rel=0.05), real


@pytest.mark.compares_clocks
def test_the_holder_of_the_gil_is_named_among_many_sleeping_threads(lab, command):
    process = lab.start(command.python, WAITERS, "crowded")
    process.read_line()
    table = command.run("record", "--wall", "-f", "table", "-d", 1, "-p", process.pid).out
    share = re.search(r"it was held by:\n\n *([\d.]+)%  spinner ", table)
    with clock_comparison():
        assert share and float(share[1]) > 95, table


@pytest.mark.parametrize("is_running", [False, True])
def test_no_thread_is_lost_under_a_low_limit_on_open_files(lab, command, is_running):
    target, function = ["--", command.python, WAITERS, "crowd_sleeps"], "sleeper"
    if is_running:
        process = lab.start(command.python, WAITERS, "many", 500)
        process.read_line()
        target, function = ["-d", 0.5, "-p", process.pid], "Event.wait"
    record = [command.program, "record", "--wall", "-o", "out.speedscope.json", *target]
    lab.run("prlimit", "--nofile=1024:1024", *record)

    file = json.loads((lab.folder / "out.speedscope.json").read_text())
    names = [frame["name"].split(" (")[0] for frame in file["shared"]["frames"]]
    stacks_by_thread = [profile["samples"] for profile in file["profiles"]]
    waiting = [it for it in stacks_by_thread if any(names[i] == function for s in it for i in s)]
    assert len(waiting) == 500


@pytest.mark.parametrize("flags", [[], [WITH_HOOK]], ids=str)
def test_a_process_that_hangs_with_the_gil_is_left_alone(lab, flags):
    process = lab.start(base_python("3.12"), WAITERS, "deadlock")
    process.read_line()
    process.write_line()
    wait_for_threads(lab, process.pid, lambda it: state_of(it, "MainThread") == PAUSED)
    threads = sorted(os.listdir(f"/proc/{process.pid}/task"))
    record = [perftramp(), "record", "--wall", "-p", process.pid, "-d", 1, "-o", "out.folded"]
    said = warnings(lab.run(*record, *flags))
    assert "holds the GIL" in said if flags else said == ""
    assert weight_under(read_folded(lab.folder / "out.folded"), "hold_gil") > 750
    assert sorted(os.listdir(f"/proc/{process.pid}/task")) == threads
