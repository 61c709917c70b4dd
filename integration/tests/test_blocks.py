"""`perftramp.profile()` records a block of its own process, and the package can run the command."""

import os
import signal

import pytest
from support.command import ordinary_user, perftramp, restore_default_sigint
from support.formats import read_folded, weight_under
from support.install import python_with_wheel, wheel
from support.lab import wait_until
from support.machine import PROGRAMS, run_tool
from support.matrix import any_python

BLOCKS = PROGRAMS / "blocks.py"
#: The functions of blocks.py take 0.1 s, which is 96 samples.
ONE_CALL = pytest.approx(96, rel=0.3)
TWO_CALLS = pytest.approx(193, rel=0.3)


def run(lab, *arguments, **options):
    return lab.run(python_with_wheel(any_python()), BLOCKS, *arguments, **options)


def samples(lab, name, *functions):
    stacks = read_folded(lab.folder / f"{name}.folded")
    return [weight_under(stacks, function) for function in functions]


def recorder_frames(lab, name):
    stacks = read_folded(lab.folder / f"{name}.folded")
    marks = ["(perftramp)", "perftramp-block", "perftramp (thread)"]
    return {label for stack in stacks for label in stack if any(it in label for it in marks)}


def test_only_the_block_is_recorded_and_its_file_is_complete_at_once(lab, python):
    done = lab.run(python, BLOCKS, "after_set_up")
    stacks = read_folded(lab.folder / "out.folded")
    assert weight_under(stacks, "first") == TWO_CALLS
    assert weight_under(stacks, "first") > 0.98 * stacks.total()
    assert done.result["written"] == (lab.folder / "out.folded").read_text()
    assert "of CPU time" in done.result["summary"] and "spin (" in done.result["summary"]
    assert done.err == ""


def test_threads_and_children_are_recorded_and_a_fork_does_not_end_the_block(lab):
    run(lab, "family")
    assert samples(lab, "out", "first", "second", "outside") == [ONE_CALL] * 3
    assert samples(lab, "out", "spin") == [pytest.approx(4 * 96, rel=0.15)]


def test_the_program_sees_no_child_descriptor_thread_or_signal(lab):
    before, inside, after = run(lab, "unnoticed").result
    assert before == inside == after
    assert samples(lab, "out", "first", "outside") == [ONE_CALL, 0]


def test_a_process_that_adopts_orphans_is_left_no_child_and_records_no_recorder(lab):
    assert run(lab, "as_subreaper").result == []
    assert recorder_frames(lab, "inner") == recorder_frames(lab, "outer") == set()


@pytest.mark.parametrize("program, outer", [("nested", TWO_CALLS), ("in_fork", ONE_CALL)])
def test_blocks_nest(lab, program, outer):
    run(lab, program)
    assert samples(lab, "outer", "first", "second") == [outer, ONE_CALL]
    assert samples(lab, "inner", "first", "second") == [0, ONE_CALL]
    assert recorder_frames(lab, "outer") == set()


@pytest.mark.parametrize("arguments", [[], ["wall"]])
def test_the_recorders_of_another_programs_blocks_are_left_out(lab, arguments):
    run(lab, "in_other_program", *arguments)
    assert samples(lab, "parent", "second")[0] > 60
    assert recorder_frames(lab, "parent") == set()


def test_the_blocks_of_two_threads_overlap(lab):
    run(lab, "overlapping")
    assert samples(lab, "earlier", "first", "second") == [ONE_CALL, 0]
    assert samples(lab, "later", "first", "second") == [0, ONE_CALL]


def start_until_signal(lab):
    command = [python_with_wheel(any_python()), BLOCKS, "until_signal"]
    process = lab.start(*command, preexec_fn=restore_default_sigint)
    assert process.read_line() == "ready"
    return process


def test_ctrl_c_does_not_end_the_recording_before_the_block(lab):
    process = start_until_signal(lab)
    os.killpg(process.pid, signal.SIGINT)
    assert process.finish().result == "interrupted"
    assert samples(lab, "out", "first", "second") == [ONE_CALL] * 2


def test_the_file_is_written_if_the_program_is_killed(lab):
    process = start_until_signal(lab)
    os.killpg(process.pid, signal.SIGKILL)
    path = lab.folder / "out.folded"
    wait_until(lambda: path.exists() and "checkpoint" not in path.read_text(), "the profile")
    assert samples(lab, "out", "first") == [ONE_CALL]


def test_waits_and_tasks_are_recorded_only_inside_the_block(lab):
    run(lab, "waiting")
    stacks = read_folded(lab.folder / "out.folded")
    napping = sum(count for stack, count in stacks.items() if "napping" in "".join(stack))
    assert napping == pytest.approx(60, rel=0.4)
    assert stacks.total() < 3 * 60


@pytest.mark.parametrize("version", ["3.6", any_python()])
def test_a_decorator_records_until_a_coroutine_or_generator_has_finished(lab, python):
    assert lab.run(python, BLOCKS, "decorated").result == [1, 1, 2, [], 3, [1, 2, 4]]
    for name in "function", "generator", "coroutine", "stream":
        assert samples(lab, name, "first") == [ONE_CALL], name


def test_bad_arguments_raise_before_the_block_and_no_failure_loses_samples(lab):
    done = run(lab, "failures", env={"TMPDIR": lab.folder})
    for case, start in {
        "format": "ValueError: cannot tell the format",
        "folder": "ValueError: cannot write missing/out.svg: its folder does not exist",
        "stream": "ValueError: the output must be a regular file",
        "function": "TypeError: output must be a path",
        "rate": "ValueError: rate must be at least 1",
        "huge rate": "ValueError: invalid value",
        "wall": "TypeError: wall must be bool",
        "raising": "KeyError",
        "unwritable": "OSError: cannot write gone/out.svg",
    }.items():
        assert done.result[case].startswith(start)
    assert samples(lab, "-\udcff", "first") == [ONE_CALL]
    assert "the profile has been saved" in done.err and list(lab.folder.glob("saved-*.pb.gz"))
    assert done.result["empty"] is None and "there are no samples" in done.err


def test_an_ordinary_user_can_nest_blocks():
    with ordinary_user() as (command, as_user):
        command.lab.run(command.python, "programs/blocks.py", "nested", **as_user)
        assert samples(command.lab, "outer", "first", "second") == [TWO_CALLS, ONE_CALL]
        assert samples(command.lab, "inner", "first", "second") == [0, ONE_CALL]


SCRIPT = """import sys
print(sys.prefix, *sys.argv[1:])
print([line for line in open("/proc/self/status") if "SigIgn" in line])
sum(range(10**6))
"""


def test_python_m_perftramp_is_the_command(lab, python):
    (lab.folder / "app.py").write_text(SCRIPT)
    done = lab.run(python, "-m", "perftramp", "record", "-o", "out.txt", "app.py", "-o", "x")
    assert done.out == lab.run(python, "app.py", "-o", "x").out
    assert "<module> (app.py" in (lab.folder / "out.txt").read_text()
    assert "Usage: perftramp " in lab.run(python, "-m", "perftramp", status=2).err


def test_a_script_is_run_by_the_environment_that_the_user_has_chosen(lab):
    (lab.folder / "app.py").write_text(SCRIPT)
    own, active = python_with_wheel(any_python()), python_with_wheel("debian")
    # pipx makes such a link.
    (lab.folder / "bin").mkdir()
    (lab.folder / "bin/perftramp").symlink_to(perftramp())
    path = {"PATH": f"{active.parent}:{os.environ['PATH']}"}
    for program, python in [(perftramp(), own), ("bin/perftramp", active)]:
        done = lab.run(program, "record", "app.py", "a b", env=path)
        assert done.out.startswith(f"{python.parents[1]} a b\n")

    (lab.folder / "app.py").write_text(f"#!{active}\n{SCRIPT}")
    (lab.folder / "app.py").chmod(0o755)
    assert lab.run(perftramp(), "record", "./app.py").out.startswith(f"{active.parents[1]}\n")


def test_the_command_is_found_in_a_target_folder(lab):
    python = python_with_wheel(any_python())
    run_tool([python, "-m", "pip", "install", "--no-index", "--target", lab.folder / "to", wheel()])
    done = lab.run(python, "-S", "-m", "perftramp", "--version", env={"PYTHONPATH": "to"})
    assert done.out.startswith("perftramp ")
