"""`perftramp record` has perf copy a lot of stack, but stores only the part that is unwound."""

import os
import re
import resource
import shlex
import signal

import pytest
from support.command import warnings
from support.formats import read_folded, weight_under
from support.install import PROGRAMS, compiled, provisioned, python_with_wheel
from support.lab import DEEP
from support.matrix import PERF_BUILDS, by_default

CALLERS = ["<module>", *["descend"] * 51, "main", "native"]


def large_frames(python, size, earlier_calls):
    library = compiled(PROGRAMS / "large_frame.c", "3.9")
    return [python, PROGRAMS / "large_frames.py", library, size, earlier_calls]


@pytest.mark.parametrize("version", ["3.9", "debian"])
@pytest.mark.parametrize("earlier_calls", ["returned", "yielded"])
def test_a_large_native_frame_keeps_its_python_callers(command, python, earlier_calls):
    done, stacks = command.record(large_frames(python, 24000, earlier_calls))
    assert weight_under(stacks, *CALLERS) > 270
    assert warnings(done) == ""


def test_a_suspended_greenlet_cuts_only_large_frames_and_the_remedy_works(command):
    python = python_with_wheel("3.9", "greenlet")
    _, stacks = command.record(large_frames(python, 6000, "switched"))
    assert weight_under(stacks, *CALLERS) > 270
    done, _ = command.record(large_frames(python, 24000, "switched"))
    remedy = re.search(r"cut short.*record with (\S+)", warnings(done))[1]
    _, stacks = command.record(large_frames(python, 24000, "switched"), remedy, "--rate", 200)
    assert weight_under(stacks, *CALLERS) > 54


def test_stale_thread_stacks_after_a_fork_do_not_cut_the_stack(command):
    _, stacks = command.record(large_frames(command.python, 6000, "forked"))
    assert weight_under(stacks, "Thread.run", "native") > 270


def test_stale_thread_stacks_from_before_the_recording_do_not_cut_it(lab, command):
    target = lab.start(*large_frames(command.python, 6000, "forked"), "on request", env=DEEP.env)
    child = int(target.read_line())
    lab.pids.add(child)
    recording = lab.start(command.program, "record", "-o", command.folded, "-p", child)
    assert b"recording process" in recording.stderr.readline()
    target.write_line()
    recording.finish()
    assert weight_under(read_folded(command.folded), "Thread.run", "native") > 270


@pytest.mark.parametrize("build", by_default("system", among=PERF_BUILDS))
def test_perf_reads_the_same_stacks_from_a_twentieth_of_the_data(lab, command, build):
    perf, wrapper = provisioned(f"perf/{build}"), lab.folder / "perf"
    real = shlex.quote(str(perf))
    wrapper.write_text(
        f'#!/bin/sh\ncase "$*" in *"-o -"*) {real} "$@" | tee whole.data;; *) {real} "$@";; esac\n'
    )
    wrapper.chmod(0o755)
    django = [python_with_wheel("3.11", "django"), PROGRAMS / "django_loop.py", 0.3]
    command.record_and_keep(django, env={"PATH": f"{lab.folder}:{os.environ['PATH']}"})

    script = [perf, "script", "--no-inline", "--max-stack=1000", "-F", "tid,time,ip,sym", "-i"]
    whole, trimmed = (lab.run(*script, it).out.split("\n\n") for it in ["whole.data", "perf.data"])
    assert sum("py::books" in sample for sample in trimmed) > 100
    assert sorted(trimmed) == sorted(whole)
    kept = (lab.folder / "perf.data").stat()
    assert kept.st_size < len(trimmed) * 65528 / 20
    assert kept.st_mode & 0o077 == 0
    assert os.uname().release in lab.run(perf, "report", "--header-only", "-i", "perf.data").out


@pytest.mark.parametrize(
    "flags, copy",
    [(["--perf-arg=--mmap-pages=1M"], 32768), (["--rate=2000"], 16384), (["--perf-arg=-z"], 8192)],
)
def test_less_stack_is_copied_at_high_rates_or_if_perf_writes_the_file(lab, command, flags, copy):
    _, stacks = command.record_and_keep([command.python, PROGRAMS / "chain.py"], *flags)
    assert weight_under(stacks, "<module>", "Cart.total") > 120
    assert f"sample_stack_user: {copy}" in lab.run("perf", "evlist", "-v", "-i", "perf.data").out


def test_a_recording_that_cannot_be_saved_is_explained_and_the_program_runs_on(command):
    def limit_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2 << 20, 2 << 20))

    words = large_frames(command.python, 24000, "returned")
    shell = ["sh", "-c", '"$@" && echo finished', "sh", *words]
    done = command.run("record", "--", *shell, preexec_fn=limit_files, status=1)
    assert done.out == "finished\n"
    assert re.search("cannot save the recording: File too large.*TMPDIR", done.err)
