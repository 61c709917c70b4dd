"""`record` and `doctor` remove only the files that they caused, and keep stack memory private."""

import os
import shutil
import subprocess

import pytest
from support.command import with_own_tmp
from support.formats import weight_under
from support.install import PROGRAMS, need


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
    record = [*in_container, "record", "-o", "other.svg", "--", *command.profiled("on_request")]
    other = lab.start(*record)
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


@pytest.mark.parametrize("flags", [[], ["--perf-arg=-z"]], ids=["plain", "compressed"])
def test_the_files_of_all_recorded_processes_are_removed(lab, command, flags):
    command.record(command.profiled("family"), *flags)
    assert os.listdir(lab.files) == []


@pytest.mark.parametrize("env", [{}, {"PYTHON_PERF_JIT_SUPPORT": "1"}], ids=["deep", "jitdump"])
def test_temporary_copies_of_the_recording_are_private(lab, command, env):
    scratch, tools, listing = (lab.folder / name for name in ["scratch", "tools", "listing"])
    scratch.mkdir()
    tools.mkdir()
    (tools / "perf").write_text(
        f'#!/bin/sh\nfind "$TMPDIR" -mindepth 1 -maxdepth 2 -printf "%m %y %f\\n" >>"{listing}"\n'
        f'exec "{shutil.which("perf")}" "$@"\n'
    )
    (tools / "perf").chmod(0o755)
    env = {**env, "TMPDIR": scratch, "PATH": f"{tools}:{os.environ['PATH']}"}
    program = ["env", command.python, PROGRAMS / "chain.py"]
    _, stacks = command.record(program, env=env, umask=0)
    assert weight_under(stacks, "leaf") > 0
    entries = {tuple(line.split()) for line in listing.read_text().splitlines()}
    copies = {name: mode for mode, _, name in entries if name.endswith(".data")}
    assert {"perf.data", "separated.data"} <= set(copies) and set(copies.values()) == {"600"}
    assert {mode for mode, kind, name in entries if kind == "d" and name != "cache"} == {"700"}
