"""`perftramp record`: the program runs as it would alone, and its profile is written."""

import os
import re
import signal
import sys
from pathlib import Path

import pytest
from support.clocks import clock_comparison
from support.command import (
    LIST_TMP,
    THROUGH_PERF,
    WITH_HOOK,
    Command,
    on_terminal,
    ordinary_user,
    path_with_perf,
    read_terminal,
    warnings,
    with_own_tmp,
)
from support.formats import functions, read_folded, weight_under
from support.lab import DEEP, FLAT, JITDUMP, MAP, map_path, wait_until
from support.machine import PROGRAMS, need, provisioned
from support.matrix import INTERPRETERS, PERF_BUILDS, by_default

#: leaf() is busy for 150 ms, and the rate is 965 Hz.
MOST_OF_A_LEAF = 120
CHAIN = ["<module>", "Cart.total", "Cart.prices", "outer", "outer.<locals>.inner", "leaf"]


@pytest.mark.parametrize("flags", [[], [WITH_HOOK], [THROUGH_PERF]], ids=str)
@pytest.mark.parametrize("version", by_default("3.6", "debian", among=INTERPRETERS))
def test_the_chain_is_recorded(lab, version, flags):
    command = Command(lab, version)
    done, stacks = command.record([command.python, PROGRAMS / "chain.py"], "--python-only", *flags)
    assert weight_under(stacks, *CHAIN) > MOST_OF_A_LEAF
    assert warnings(done) == ""


@pytest.mark.parametrize("build", by_default("none", "system", among=["none", *PERF_BUILDS]))
def test_threads_forks_and_programs_are_followed(lab, command, build):
    flags = [] if build == "none" else [THROUGH_PERF]
    env = {"PATH": lab.files} if build == "none" else path_with_perf(lab, build)
    _, stacks = command.record(command.profiled("family"), *flags, env=env)
    assert weight_under(stacks, "Thread.run", "in_thread", "leaf") > MOST_OF_A_LEAF
    assert weight_under(stacks, "family", "in_fork", "leaf") > MOST_OF_A_LEAF
    assert weight_under(stacks, "<module>", "in_program", "leaf") > 5.4 * 60


@pytest.mark.parametrize("flags", [[], [WITH_HOOK]], ids=str)
def test_streams_arguments_and_status_are_the_programs(lab, command, flags):
    words = command.profiled("streams", "-o", "a b", "--")
    alone = lab.start(*words)
    recorded = lab.start(command.program, "record", *flags, "--", *words)
    for process in alone, recorded:
        process.write_line("from stdin")
    alone, recorded = alone.finish(status=7), recorded.finish(status=7)
    assert recorded.out.startswith("FROM STDIN\n['-o', 'a b', '--']")
    assert recorded.out == alone.out
    assert recorded.err.startswith("to stderr\nperftramp: wrote flame.svg")


def test_a_killed_program_still_has_its_profile(command):
    _, stacks = command.record(command.profiled("killed"), status=128 + signal.SIGKILL)
    assert weight_under(stacks, "killed", "leaf") > MOST_OF_A_LEAF


def test_ctrl_c_reaches_the_program_once_and_the_result_is_written(lab, command):
    record = [command.program, "record", "-o", command.folded, "--"]
    process, terminal = on_terminal(lab, *record, *command.profiled("until_stopped"))
    with terminal:
        read_terminal(terminal, until="\n")
        terminal.write(b"\x03")
        shown = read_terminal(terminal)
    assert process.wait() == 5, shown
    assert weight_under(read_folded(command.folded), "tidy_up", "leaf") > MOST_OF_A_LEAF


def test_a_signal_to_us_is_passed_on(lab, command):
    record = [command.program, "record", "-o", command.folded, "--"]
    process = lab.start(*record, *command.profiled("until_stopped"))
    process.read_line()
    process.terminate()
    process.finish(status=5)
    assert weight_under(read_folded(command.folded), "tidy_up", "leaf") > MOST_OF_A_LEAF


def test_after_the_duration_the_result_is_written_and_the_program_runs_on(lab, command):
    record = [command.program, "record", "-o", command.folded, "--duration", "0.5", "--"]
    process = lab.start(*record, *command.profiled("on_request"))
    process.read_line()
    wait_until(command.folded.exists, "the result")
    process.write_line()
    assert process.finish().out == "done\n"
    assert weight_under(read_folded(command.folded), "leaf") == 0


@pytest.mark.parametrize("flags", [[], [WITH_HOOK]], ids=str)
@pytest.mark.parametrize("version", ["3.9", "3.13"])
def test_nothing_is_left_but_the_result(lab, version, flags):
    command = Command(lab, version)
    env = {"HOME": "/tmp", "PERFTRAMP_DIR": None}
    record = [command.program, "record", *flags, "--", *command.profiled("family")]
    done = lab.run(*with_own_tmp(f'cd /tmp && "$@" && {LIST_TMP}'), *record, env=env)
    assert done.out == "flame.svg\n"


@pytest.mark.parametrize(
    "setup, flags",
    [
        *((setup, []) for setup in [DEEP, MAP, JITDUMP, FLAT]),
        *((setup, [THROUGH_PERF]) for setup in [DEEP, MAP, JITDUMP]),
    ],
)
def test_a_running_process_and_its_worker_are_recorded_until_ctrl_c(lab, command, setup, flags):
    """They have enabled names themselves, and keep them."""
    target = lab.start(*command.profiled("with_worker"), env=setup.env)
    lab.pids.add(int(target.read_line()))
    process, terminal = on_terminal(
        lab, command.program, "record", "-o", command.folded, "-p", target.pid, *flags
    )
    with terminal:
        read_terminal(terminal, until="Ctrl-C")
        target.write_line()
        target.read_line()
        terminal.write(b"\x03")
        shown = read_terminal(terminal)
    assert process.wait() == 0 and "warning" not in shown, shown
    stacks = read_folded(command.folded)
    assert weight_under(stacks, "on_request", "leaf") > 0.8 * sum(stacks.values()) > 15
    assert map_path(target.pid).exists() or setup.uses_jitdump
    target.write_line()
    assert target.finish().out == "done\n"


def test_a_process_without_names_is_named_for_the_duration(lab, command):
    target = lab.start(*command.profiled("forever"))
    target.read_line()
    done = command.run("record", "-p", target.pid, "--duration", 0.3, "-f", "table", THROUGH_PERF)
    assert warnings(done) == "" and "leaf" in done.out
    assert "already disabled" in command.run("detach", target.pid).err
    assert target.poll() is None


def test_an_ordinary_user_can_record():
    paranoia = int(Path("/proc/sys/kernel/perf_event_paranoid").read_text())
    need(paranoia <= 2, "perf_event_paranoid at 2 or less")
    with ordinary_user() as (command, as_user):
        done, stacks = command.record(command.profiled("family"), **as_user)
        assert weight_under(stacks, "family", "in_fork", "leaf") > 0.7 * MOST_OF_A_LEAF
        assert ("time in the kernel is left out" in done.err) == (paranoia == 2)
        assert warnings(done) == ""

        target = command.lab.start(*command.profiled("forever"), env=DEEP.env, **as_user)
        target.read_line()
        done = command.run("record", "-p", target.pid, "-d", 0.3, "-f", "table", **as_user)
        assert "forever (" in done.out
        advice = command.run("doctor", **as_user).out
        printed = re.search(r"^    (\w+=1 perf .*) app.py", advice, re.M)
        command.lab.run("bash", "-c", f"{printed[1]} programs/chain.py >log", **as_user)
        command.remove_maps_after_test()
        assert weight_under(command.report(**as_user)[1], "leaf") > 0.7 * MOST_OF_A_LEAF

        if as_user:
            other = command.lab.start("cat")
            done = command.run("record", "-p", other.pid, status=1, **as_user)
            assert "run this as its user" in done.err


@pytest.mark.parametrize("flags", [[], [THROUGH_PERF]], ids=["own", "perf"])
def test_lines_and_depth(command, flags):
    done, stacks = command.record(command.profiled("deep"), "--lines", "--python-only", *flags)
    stack = max(stacks, key=stacks.get)
    assert functions(stack) == ["<module>", "deep", *["descend"] * 301, "leaf"]
    line = (PROGRAMS / "profiled.py").read_text().splitlines().index("    descend(300)") + 1
    assert stack[1] == f"deep (programs/profiled.py:{line})"
    assert warnings(done) == ""


@pytest.mark.compares_clocks
def test_rate_and_event(command):
    _, stacks = command.record([command.python, PROGRAMS / "chain.py"], "--rate", 200)
    with clock_comparison():
        assert 24 <= weight_under(stacks, "leaf") <= 45
    _, stacks = command.record(command.profiled("faults"), "-e", "page-faults")
    assert weight_under(stacks, "faults", "touch") == pytest.approx(500, abs=40)
    done, _ = command.record([command.python, PROGRAMS / "chain.py"], "--perf-arg=-c5000000")
    with clock_comparison():
        assert 24 <= int(re.search(r"(\d+) samples", done.err)[1]) <= 90


@pytest.mark.parametrize("version", ["3.12", "3.13"])
def test_newer_interpreters_use_their_own_support_on_request(lab, command, version):
    lab.variables["PERFTRAMP_BUILTIN"] = "1"
    script = lab.folder / "tool"
    script.write_text(
        f"#!{provisioned(f'python/{version}')}\n{(PROGRAMS / 'chain.py').read_text()}"
    )
    script.chmod(0o755)
    done, stacks = command.record([script], "--python-only", THROUGH_PERF)
    assert f"perf support of Python {version} itself" in done.err
    assert functions(max(stacks, key=stacks.get)) == CHAIN
    assert warnings(done) == ""


@pytest.mark.parametrize("env", [{}, {"PYTHON_PERF_JIT_SUPPORT": "1"}], ids=["map", "jitdump"])
def test_own_support_behind_a_wrapper_gives_whole_stacks(lab, command, env):
    lab.variables["PERFTRAMP_BUILTIN"] = "1"
    wrapped = ["env", provisioned("python/3.13"), PROGRAMS / "chain.py"]
    done, stacks = command.record(wrapped, "--python-only", THROUGH_PERF, env=env)
    assert functions(max(stacks, key=stacks.get)) == CHAIN and warnings(done) == ""


def test_the_printed_command_makes_the_recording(lab, command):
    app = lab.folder / "it's $here.py"
    app.symlink_to(PROGRAMS / "chain.py")
    printed = command.run("record", "--dry-run", "--", command.python, app).out
    assert sorted(os.listdir(lab.folder)) == ["files", app.name]
    lab.run("bash", "-c", printed)
    command.remove_maps_after_test()
    assert weight_under(command.report("--python-only")[1], *CHAIN) > MOST_OF_A_LEAF


@pytest.mark.parametrize("flags, mode", [(["--mode=flat"], None), ([], " Flat")])
def test_flat_mode_is_recorded_without_a_call_graph(command, flags, mode):
    words, env = [*flags, "--", command.python, PROGRAMS / "chain.py"], {"PERFTRAMP_MODE": mode}
    done = command.run("record", "-f", "table", *words, env=env)
    # On some processors the list's iterator takes as long as the function's own bytecode.
    first_rows = r"^  self  function\n(.*listiter_next.*\n)? *[\d.]+%  leaf \("
    assert re.search(first_rows, done.out, re.M), done.out
    assert warnings(done) == ""


def test_a_running_process_is_recorded_in_flat_mode(lab, command):
    target = lab.start(*command.profiled("forever"))
    target.read_line()
    done = command.run("record", "-p", target.pid, "-d", 1, "--mode=flat", "-f", "table")
    assert "  self  function\n" in done.out and "%  leaf (" in done.out
    advice = command.run("attach", target.pid, env={"PERFTRAMP_MODE": "flat"}).err
    assert f"`perf record -p {target.pid}`" in advice


def test_flat_mode_says_when_it_names_little(command):
    unnamed = "import perftramp\nperftramp.deactivate()\nexec('for _ in range(10**7): pass')"
    done, _ = command.record([command.python, "-c", unnamed], "--mode=flat")
    assert re.search(r"\d+% of the time in bytecode has no Python name", warnings(done))


@pytest.mark.parametrize(
    "words", [["record", "-f", "table", "-o"], ["record", "--keep-data"], ["callgrind", "-o"]]
)
def test_an_output_never_replaces_a_python_program(lab, command, words):
    (lab.folder / "app.py").write_text("pass")
    done = command.run(*words, "app.py", "app.py", status=1)
    assert "would replace a Python program" in done.err
    assert (lab.folder / "app.py").read_text() == "pass"


@pytest.mark.parametrize(
    "arguments, status, words",
    [
        (["--", "no-such-program"], 127, "cannot run no-such-program"),
        (["4242"], 127, "cannot run 4242.*-p 4242"),
        (["--", "-m", "json.tool"], 127, "cannot run -m.*python -m"),
        (["--", "./out.svg"], 126, "Permission denied"),
        (["-p", 2**22 + 1], 1, "there is no process 4194305"),
        (["-e", "no-such-event", "--", "touch", "ran"], 1, "no-such-event.*check --event"),
        (["--perf-arg=--nonsense", "--", "touch", "ran"], 1, "nonsense.*--perf-arg"),
        (["--keep-data", "out.svg", "--", "touch", "ran"], 1, "name the same file"),
        (["--keep-data", "no/where", "--", "touch", "ran"], 1, "folder does not exist"),
        (["--lines", "--mode=mixed", "--", "touch", "ran"], 1, "only deep mode has line numbers"),
        (["--lines", "--mode=flat", "--", "touch", "ran"], 1, "only deep mode has line numbers"),
        (["--duration=nan", "--", "touch", "ran"], 2, "number of seconds"),
        (["--rate", 1, "--", "true"], 1, "no samples.*almost no CPU time.*--wall"),
        (["--rate", 1, "--", "sh", "-c", "exit 3"], 3, "no samples"),
    ],
)
def test_a_failed_run_says_why_and_keeps_the_old_result(lab, command, arguments, status, words):
    (lab.folder / "out.svg").write_text("old")
    done = command.run("record", "-o", "out.svg", *arguments, status=status)
    assert re.search(words, done.err)
    assert (lab.folder / "out.svg").read_text() == "old"
    assert sorted(os.listdir(lab.folder)) == ["files", "out.svg"]


@pytest.mark.parametrize(
    "output, words", [("no/where.svg", "folder does not exist"), ("out.json", "give --format")]
)
def test_a_bad_output_is_found_before_the_program_runs(lab, command, output, words):
    assert words in command.run("record", "-o", output, "--", "touch", "ran", status=1).err
    assert not (lab.folder / "ran").exists()


def test_missing_or_forbidden_perf_is_explained(lab, command):
    record = [command.program, "record", "-e", "cycles", "--", "/bin/true"]
    said = lab.run(*record, env={"PATH": lab.files}, status=1).err
    assert re.search("only perf understands this --event.*install linux-perf", said)
    forbid = [sys.executable, PROGRAMS / "forbid_perf_events.py"]
    assert "perf_event_paranoid" in lab.run(*forbid, *record, status=1).err


def test_the_profile_is_saved_elsewhere_if_the_result_cannot_be_written(lab, command):
    record = ["record", "-f", "svg", "-o", "/dev/full", "--", command.python, PROGRAMS / "chain.py"]
    done = command.run(*record, env={"TMPDIR": lab.folder}, status=1)
    assert "No space left" in done.err
    _, stacks = command.report(re.search(r"`perftramp report (.*)`", done.err)[1], "--python-only")
    assert weight_under(stacks, *CHAIN) > MOST_OF_A_LEAF


@pytest.mark.parametrize("earlier", ["flame.svg", "kept.data"])
def test_a_command_that_fails_at_once_leaves_an_earlier_result(lab, command, earlier):
    (lab.folder / earlier).write_text("earlier")
    record = ["record", "--keep-data", "kept.data", "--", command.python]
    done = command.run(*record, "mistyped.py", status=2)
    assert (lab.folder / earlier).read_text() == "earlier"
    assert f"{earlier} was not replaced" in done.err
    assert sorted(os.listdir(lab.folder)) == ["files", earlier] and not os.listdir(lab.files)


def test_a_command_that_fails_after_some_work_replaces_an_earlier_result(command):
    command.folded.write_text("earlier 1\n")
    _, stacks = command.record(command.profiled("fails_late"), status=3)
    assert weight_under(stacks, "fails_late", "leaf") > MOST_OF_A_LEAF


def test_a_clock_in_place_of_a_missing_counter_is_announced(lab, command):
    counted = lab.run("perf", "stat", "-x;", "-e", "cycles", "true", status=None).err
    has_counter = re.search(r"^\d+;.*cycles", counted, re.M) is not None
    done, _ = command.record([command.python, PROGRAMS / "chain.py"], "-e", "cycles")
    announced = re.search(r"cannot sample cycles.*(cpu|task)-clock instead", warnings(done))
    assert bool(announced) != has_counter, done.err


def test_nested_generator_expressions_at_module_level_are_two_frames(lab):
    command = Command(lab, "3.11")
    code = "m = [range(3000)] * 3000\nsum(sum(x for x in r) for r in m)"
    _, stacks = command.record([command.python, "-c", code], "--python-only")
    assert weight_under(stacks, "<module>", "<genexpr>", "<genexpr>.<genexpr>") > 0
    assert weight_under(stacks, "<module>", "<genexpr>.<genexpr>") == 0
