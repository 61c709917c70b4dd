"""`record` and `doctor` remove only the files that they caused, and keep stack memory private."""

import os
import subprocess

import pytest
from support.command import THROUGH_PERF, WITH_HOOK, with_own_tmp
from support.machine import PROGRAMS, need


@pytest.fixture
def in_container(command):
    """A command prefix that runs `perftramp` as in a container. It has a private /tmp and process
    ids that start from 1, but its PERFTRAMP_DIR is shared."""
    need(os.geteuid() == 0, "root, for a namespace of process ids")
    namespace = ["unshare", "--pid", "--mount-proc", "--kill-child"]
    need(subprocess.run([*namespace, "true"]).returncode == 0, "namespaces of process ids")
    mount = "mkdir /tmp/work && mount --no-canonicalize --bind . /tmp/work"
    script = f'{mount} && cd /tmp/work && PERFTRAMP_DIR=/tmp/work/files exec "$@"'
    return [*with_own_tmp(script), *namespace, command.program]


def owners(paths):
    return {path.name.split("-")[1] for path in paths}


def test_files_of_other_runs_with_the_same_process_id_stay(lab, command, in_container):
    def keep(name):
        before = set(lab.files.iterdir())
        record = ["record", "-o", "kept.svg", "--keep-data", name]
        lab.run(*in_container, *record, "--", command.python, PROGRAMS / "chain.py")
        return set(lab.files.iterdir()) - before

    earlier = keep("earlier.data")
    record = [*in_container, "record", "-o", "other.svg", WITH_HOOK]
    other = lab.start(*record, "--", *command.profiled("on_request"))
    pid = other.read_line()
    simultaneous = keep("simultaneous.data")
    other.write_line()
    other.finish()

    assert owners(earlier) == owners(simultaneous) == {pid}
    assert set(lab.files.iterdir()) == earlier | simultaneous


def test_doctor_leaves_the_files_of_other_runs_with_the_same_process_id(lab, in_container):
    endings = ["perftramp-{}-other.so", "perftramp-{}-other.tree", "jit-{}.dump", "jitted-{}-1.so"]
    others = {lab.files / name.format(pid) for name in endings for pid in range(1, 50)}
    for path in others:
        path.touch()
    lab.run(*in_container, "doctor")
    assert set(lab.files.iterdir()) == others


@pytest.mark.parametrize("flags", [[WITH_HOOK], ["--perf-arg=-z"]], ids=["plain", "compressed"])
def test_the_files_of_all_recorded_processes_are_removed(lab, command, flags):
    command.record(command.profiled("family"), *flags)
    assert os.listdir(lab.files) == []


@pytest.mark.parametrize("flags", [[], [THROUGH_PERF]], ids=["own", "perf"])
def test_copies_of_the_stack_are_private(lab, command, flags):
    scratch = lab.folder / "scratch"
    scratch.mkdir()
    listing = ["sh", "-c", '"$@" && find "$TMPDIR" -mindepth 1 -printf "%m\\n"', "sh"]
    program = [*listing, command.python, PROGRAMS / "chain.py"]
    done, _ = command.record(program, *flags, env={"TMPDIR": scratch}, umask=0)
    assert set(done.out.split()) == ({"700", "600"} if flags else set())
    command.record_and_keep(program[4:], *flags, umask=0)
    assert (lab.folder / "perf.data").stat().st_mode & 0o777 == 0o600
