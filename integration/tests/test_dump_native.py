"""`perftramp dump` with native frames, variables and descendants."""

import json
import re
import signal

import pytest
from support.command import ordinary_user, perftramp
from support.dump import (
    HANGS,
    PYTHON_CALLERS,
    VERSIONS_WITH_2_7,
    build_hangs,
    line_of,
    names,
    own_frames,
    start_hang,
    state_of,
    wait_for_threads,
)
from support.install import python_with_wheel
from support.lab import DEEP, FLAT, MIXED, wait_until
from support.machine import PROGRAMS
from support.matrix import any_python, by_default
from support.preload import base_python


def main_thread_in(lab, pid, function, **options):
    def has_arrived(threads):
        return function in names(threads["MainThread"])

    return wait_for_threads(lab, pid, has_arrived, flags=["--native"], **options)["MainThread"]


@pytest.mark.parametrize("version", VERSIONS_WITH_2_7)
def test_a_deadlock_in_c_names_both_functions_and_their_lines(lab, version):
    process = start_hang(lab, base_python(version), "native", build_hangs(lab), "deadlock")

    def is_deadlocked(threads):
        return [("waits_for" in it) for it in threads.values()] == [True, True]

    threads = wait_for_threads(lab, process.pid, is_deadlocked, flags=["--native"])
    main, other = threads.values()
    assert (main["waits_for"], other["waits_for"]) == (other["tid"], main["tid"])
    assert own_frames(main) == ["take_both", "lock_forwards", "deadlock", *PYTHON_CALLERS]
    assert own_frames(other) == ["take_both", "lock_backwards"]
    assert not any("problems" in it or not it["is_consistent"] for it in threads.values())

    # The C function that calls Python again lies between the right frames.
    between = main["frames"][names(main).index("<lambda>") + 1 : names(main).index("native")]
    assert not any("ffi" in frame["library"] for frame in between)
    assert version in ("debian", "conda") or any("sort" in frame["name"] for frame in between)

    text = lab.run(perftramp(), "dump", "--native", process.pid).out
    source = PROGRAMS / "hangs.c"
    for direction in "forwards", "backwards":
        inlined = f"take_both ({source}:{line_of('waits')}) [inlined in hangs.so]"
        assert f"{inlined}\n    lock_{direction} ({source}:{line_of(direction)}) [hangs.so]" in text
    deadlock = f"deadlock: thread {main['tid']} waits for thread {other['tid']}, which"
    assert deadlock in text

    process.send_signal(signal.SIGSTOP)
    wait_for_threads(
        lab, process.pid, lambda it: all("stopped" in one["state"] for one in it.values())
    )
    assert deadlock in lab.run(perftramp(), "dump", process.pid).out


@pytest.mark.parametrize(
    "flags, function, expected",
    [
        (["-O0"], "with_buffer", ["wait_with_buffer"]),
        (["-O2", "-fno-omit-frame-pointer"], "with_buffer", ["wait_with_buffer"]),
        (["-O2"], "with_alloca", ["wait_after_alloca", "[inferred callers]"]),
    ],
)
def test_a_frame_pointer_that_was_never_saved_is_found(lab, flags, function, expected):
    """Old return addresses lie in the waiting function's buffer."""
    library = build_hangs(lab, *flags)
    process = start_hang(lab, base_python(any_python()), "native", library, function)
    thread = main_thread_in(lab, process.pid, expected[0])
    assert own_frames(thread) == [*expected, function, *PYTHON_CALLERS]


def test_a_c_library_without_unwind_rules_is_passed(lab):
    process = start_hang(lab, base_python("musl"), "threads", 1)
    threads = wait_for_threads(
        lab, process.pid, lambda it: state_of(it, "idle-0") == "waiting: sleep", flags=["--native"]
    )
    found = names(threads["idle-0"])
    assert found[found.index("idle") - 1] == "time_sleep"
    assert "problems" not in threads["idle-0"]


def test_cpp_functions_have_their_own_names(lab):
    library = build_hangs(lab, "-xc++")
    process = start_hang(lab, base_python(any_python()), "native", library, "_Z8deadlockv")
    thread = main_thread_in(lab, process.pid, "lock_forwards")
    assert own_frames(thread) == ["take_both", "lock_forwards", "deadlock", *PYTHON_CALLERS]


def test_a_thread_that_spins_in_c_is_read_without_privileges_and_without_a_stop():
    with ordinary_user() as (command, as_user):
        lab = command.lab
        program = [command.python, "programs/hangs.py", "native", build_hangs(lab), "spin"]
        process = lab.start(*program, **as_user)
        process.read_line()
        options = {"program": command.program, **as_user}
        main_thread_in(lab, process.pid, "count_forever", **options)

        def voluntary_switches():
            with open(f"/proc/{process.pid}/status") as status:
                return re.search(r"\nvoluntary_ctxt_switches:\s*(\d+)", status.read())[1]

        before = voluntary_switches()
        thread = main_thread_in(lab, process.pid, "count_forever", **options)
        assert voluntary_switches() == before
        assert (thread["state"], thread["frames"][0]["line"]) == ("running", line_of("spins"))
        assert own_frames(thread) == ["count_forever", "spin", *PYTHON_CALLERS]


def test_without_perf_events_a_running_thread_says_how_to_get_its_native_frames(lab):
    python = base_python(any_python())
    process = start_hang(lab, python, "native", build_hangs(lab), "spin")
    main_thread_in(lab, process.pid, "count_forever")
    dump = [
        python,
        PROGRAMS / "forbid_perf_events.py",
        perftramp(),
        "dump",
        "--native",
        process.pid,
    ]

    text = lab.run(*dump).out
    assert "handle (" in text and "count_forever" not in text
    lab.run("sh", "-c", re.search(r"`(kill -STOP \d+)`", text)[1])
    wait_until(lambda: "count_forever" in lab.run(*dump).out, "the stopped thread's frames")


@pytest.mark.parametrize("setup", by_default(DEEP, among=[DEEP, MIXED, FLAT]))
def test_the_hook_adds_no_frames(lab, setup):
    python = python_with_wheel(any_python())
    process = start_hang(lab, python, "native", build_hangs(lab), "with_buffer", env=setup.env)
    thread = main_thread_in(lab, process.pid, "wait_with_buffer")
    assert own_frames(thread) == ["wait_with_buffer", "with_buffer", *PYTHON_CALLERS]
    assert "problems" not in thread


@pytest.mark.parametrize("version", VERSIONS_WITH_2_7)
def test_variables_are_shortened_and_run_no_code(lab, version):
    process = start_hang(lab, base_python(version), "variables")
    assert "4711" not in re.sub(
        r"\b(Process|Thread) \d+", "", lab.run(perftramp(), "dump", process.pid).out
    )

    dump = json.loads(lab.run(perftramp(), "dump", "--locals", "--json", process.pid).out)
    (variables,) = (
        it["locals"] for it in dump["threads"][0]["frames"] if it["name"].endswith("wait")
    )
    arguments = [it["name"] for it in variables if it["is_argument"]]
    assert arguments == ["number", "captured", "rest", "options"]
    unicode, data = ("u", "") if version == "2.7" else ("", "b")
    assert {it["name"]: re.sub("0x[0-9a-f]+", "X", it["value"]) for it in variables} == {
        "number": "4711",
        "captured": "2",
        "rest": "('more',)",
        "options": "{'retries': 3}",
        "nothing": "None",
        "yes": "True",
        "no": "False",
        "ratio": "-2.5",
        "zero": "0",
        "negative": str(-(2**40)),
        "large": str(10**30),
        "huge": "<int of more than 990 bits>",
        "text": unicode + r"'café €\x1b[2J\n'",
        "data": data + r"'\xff\''",
        "long_text": f"'{'x' * 72}'...99928 more",
        "many": f"[{', '.join(map(str, range(23)))}, ...977 more]",
        "nested": "{'key': [1, <tuple of 1>]}",
        "members": "{7}",
        "order": "<Order at X>",
        "impostor": "<int at X>",
        "circle": "[[<list of 1>]]",
        "outer": "'from outside'",
    }
    assert process.poll() is None


def test_threads_with_the_same_stack_are_shown_once(lab):
    process = start_hang(lab, base_python(any_python()), "threads", 30)

    def grouped():
        text = lab.run(perftramp(), "dump", "--native", process.pid).out
        return (
            re.search(r'\n30 threads \(\d+ "idle-0", .* and 22 more\): waiting: sleep\n', text)
            and text
        )

    assert wait_until(grouped, "the threads to sleep").count(f"idle ({HANGS}:") == 1


def test_descendants_are_shown_and_equal_ones_once(lab):
    shell = ["sh", "-c", '"$@"; true', "sh"]
    process = lab.start(*shell, base_python(any_python()), HANGS, "family")
    process.read_line()

    def grouped():
        text = lab.run(perftramp(), "dump", "--children", process.pid).out
        return (
            re.search(r"\n3 processes \(.*hangs.py\n", text) and f"idle ({HANGS}:" in text and text
        )

    text = wait_until(grouped, "the workers to sleep")
    assert text.count(f"idle ({HANGS}:") == 1
    assert re.search(r"Process \d+: cat\nNo Python", text)
    family = json.loads(lab.run(perftramp(), "dump", "--children", "--json", process.pid).out)
    assert [it["python"] is None for it in family["processes"]].count(True) == 2
    assert len(family["processes"]) == 6
