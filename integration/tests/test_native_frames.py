"""Native frames are named and unwound as perf does it, from the very files that the program ran."""

import os
import re
import shutil
import subprocess
from collections import Counter
from pathlib import Path

import pytest
from support.command import WITH_HOOK, ordinary_user, perftramp, warnings
from support.compiler import compiled
from support.formats import functions, read_folded, weight_under
from support.install import python_with_wheel
from support.lab import DEEP, FRAME_POINTERS, MIXED, wait_until
from support.machine import PROGRAMS, ROOT, need, provisioned, run_tool
from support.matrix import PERF_BUILDS, by_default
from support.perf import Perf
from support.preload import base_python


def build(library, *flags):
    library.unlink(missing_ok=True)
    run_tool(["gcc", "-O2", "-shared", "-fPIC", *flags, PROGRAMS / "native_kinds.c", "-o", library])
    return library


def stacks_from_perf(perf):
    """In the form of `functions`, for the samples that perf has unwound."""
    samples = perf.samples("--max-stack=1000")
    # Some builds of perf show the parameters of a C++ function.
    bare = re.compile(r"py::([^:]+):.*|([^@]+)@@?GLIBC.*|([^(]+)\(.*")
    return Counter(tuple(bare.sub(r"\1\2\3", name) for name in it.frames) for it in samples)


def share_in_common(ours, theirs):
    """The share of perf's stacks that we have too. Where perf has lost its way, ours may go on."""
    ours = Counter(tuple(functions(stack)) for stack in ours.elements())
    common, rest = ours & theirs, list((ours - theirs).elements())
    for stack in (theirs - ours).elements():
        inner = tuple(name for name in stack if name != "[unknown]")
        longer = next((it for it in rest if it[len(it) - len(inner) :] == inner), None)
        if longer:
            rest.remove(longer)
            common[stack] += 1
    return common.total() / theirs.total(), list(theirs - common)[:2], rest[:2]


@pytest.mark.parametrize("build", by_default("system", among=PERF_BUILDS))
@pytest.mark.parametrize("setup", [MIXED, FRAME_POINTERS])
def test_the_stacks_are_those_of_perf_script(lab, command, setup, build):
    version = "frame-pointers" if setup is FRAME_POINTERS else "3.9"
    perf, example = Perf(lab, build), ROOT / "examples/callback"
    env = {"PYTHONPATH": compiled(example / "integrator.cpp", version).parent}
    perf.record(setup, python_with_wheel(version), example / "signal_energy.py", env=env)
    ours, theirs = command.report(perf.data, "--all-frames")[1], stacks_from_perf(perf)
    ours = Counter(
        {tuple(it for it in stack if it != "[missing callers]"): n for stack, n in ours.items()}
    )
    share, *examples = share_in_common(ours, theirs)
    assert theirs.total() > 200 and share > 0.97, examples


def python_chains(stacks):
    chains = Counter()
    for stack, weight in stacks.items():
        # Two functions of the same name in one file have their first lines in their labels.
        python = [it for it in stack if re.search(r"(\.py|>)(:\d+)?\)$", it)]
        chains[tuple(functions(python))] += weight
    return chains


@pytest.mark.parametrize("build", by_default("system", among=PERF_BUILDS))
@pytest.mark.parametrize("recorder", ["perf", "perftramp"])
def test_deep_modes_python_callers_are_those_of_perf_script(lab, command, recorder, build):
    perf = Perf(lab, build)
    django = [python_with_wheel("3.11", "django"), PROGRAMS / "django_loop.py", 0.3]
    if recorder == "perf":
        perf.record(DEEP, *django)
    else:
        command.record_and_keep(django)
        perf.data = lab.folder / "perf.data"
    ours = python_chains(command.report(perf.data, "--all-frames")[1])
    samples = perf.samples("--max-stack=1000")
    theirs = Counter(tuple(it.chain) for it in samples if it.chain)
    common = ours & theirs
    if recorder == "perftramp":
        # Its frames are the interpreter's. A trampoline's call begins before its frame does.
        callers = Counter(chain[:-1] for chain in (theirs - ours).elements())
        common += (ours - theirs) & callers
    assert theirs.total() > 300 and common.total() > 0.99 * theirs.total()
    assert perf.data.stat().st_size < len(samples) * (4096 if recorder == "perftramp" else 10000)


def call_native(command, library, *names):
    return [command.python, PROGRAMS / "call_native.py", library, *names]


def test_debug_files_the_vdso_signal_handlers_and_other_jits_have_names(lab, command):
    library = build(lab.folder / "native.so")
    run_tool(["objcopy", "--only-keep-debug", library, lab.folder / "native.debug"])
    run_tool(["objcopy", "--strip-all", f"--add-gnu-debuglink={lab.folder}/native.debug", library])
    names = ["hidden", "in_vdso", "in_signal_handler", "in_generated_code"]
    done, stacks = command.record(call_native(command, library, *names))

    def weight(caller, innermost):
        in_caller = (it for it in stacks if {"caller", caller} <= set(functions(it)))
        return sum(stacks[stack] for stack in in_caller if innermost in ";".join(stack))

    assert weight("hidden", "original_work (native.so)") > 170
    assert weight("in_vdso", "([vdso])") > 100
    assert weight("in_signal_handler", "original_work") > 170
    assert weight("in_generated_code", "JS:*loop app.js:3") > 170
    assert warnings(done) == ""


def test_names_and_unwind_rules_come_from_debuginfods_cache(lab, command):
    build_id = "12345678" * 5
    without_tables = ["-g", "-fno-asynchronous-unwind-tables", f"-Wl,--build-id=0x{build_id}"]
    library = build(lab.folder / "native.so", *without_tables)
    cached = lab.folder / "cache/debuginfod_client" / build_id / "debuginfo"
    cached.parent.mkdir(parents=True)
    run_tool(["objcopy", "--only-keep-debug", "--compress-debug-sections", library, cached])
    run_tool(["objcopy", "--strip-all", library])

    env = {"XDG_CACHE_HOME": lab.folder / "cache", "DEBUGINFOD_CACHE_PATH": None}
    _, stacks = command.record(call_native(command, library, "hidden"), env=env)
    whole = {"caller", "ffi_call", "hidden", "original_work"}
    assert sum(stacks[stack] for stack in stacks if whole <= set(functions(stack))) > 150


@pytest.mark.parametrize("flags", [[], ["-N"], ["--no-buildid"]], ids=str)
def test_a_library_that_is_rebuilt_before_the_report_is_not_misnamed(lab, command, flags):
    library = build(lab.folder / "native.so")
    record = [
        "perf",
        "record",
        "--no-bpf-event",
        "-e",
        "cpu-clock",
        "-F",
        999,
        *DEEP.record,
        *flags,
    ]
    lab.run(
        *record, "-o", "perf.data", "--", *call_native(command, library, "hidden"), env=DEEP.env
    )
    command.remove_maps_after_test()
    build(library, "-DNAME=another_work")
    done, stacks = command.report()
    assert weight_under(stacks, "another_work") == 0
    if flags:
        assert f"has changed since it was loaded: {library}" in warnings(done)
        assert weight_under(stacks, "[unknown]") > 170
    else:
        assert weight_under(stacks, "original_work") > 170 and warnings(done) == ""


def test_a_library_that_is_rebuilt_during_the_recording_has_both_names(lab, command):
    library, other = build(lab.folder / "a.so"), build(lab.folder / "b.so", "-DNAME=another_work")
    script = f'"$@" && cp {other} {library} && "$@" && rm {library}'
    done, stacks = command.record(
        ["sh", "-c", script, "sh", *call_native(command, library, "hidden")]
    )
    assert min(weight_under(stacks, it) for it in ["original_work", "another_work"]) > 170
    assert warnings(done) == ""


def test_an_interpreter_that_is_removed_at_exit_has_whole_stacks(lab, command):
    library = Path(
        run_tool([base_python("3.9"), "-c", "import sys; print(sys.base_prefix)"]).strip()
    )
    (lab.folder / "unpacked").mkdir()
    shutil.copy(library / "lib/libpython3.9.so.1.0", lab.folder / "unpacked")
    script = 'LD_PRELOAD="$LD_PRELOAD:$PWD/unpacked/libpython3.9.so.1.0" "$@"; rm -r unpacked'
    program = ["sh", "-c", script, "sh", base_python("3.9"), PROGRAMS / "chain.py"]
    done, stacks = command.record(program, "--all-frames")
    assert "/unpacked/libpython" in "".join(max(stacks, key=stacks.get))
    assert weight_under(stacks, "leaf", "_PyEval_EvalFrameDefault") > 120 and warnings(done) == ""


@pytest.mark.parametrize("upgraded", ["program", "library"])
def test_a_file_that_was_upgraded_before_an_ordinary_users_recording_has_names(upgraded):
    with ordinary_user() as (command, as_user):
        folder = command.lab.folder
        shutil.copy(provisioned("python/debian"), folder / "python3")
        library = build(folder / "native.so")
        program = [folder / "python3", "programs/call_native.py", library, *["in_vdso"] * 100]
        target = command.lab.start(*program, **as_user)
        wait_until(
            lambda: "native.so" in Path(f"/proc/{target.pid}/maps").read_text(), "the library"
        )
        path = library if upgraded == "library" else program[0]
        path.unlink()
        shutil.copy("/bin/true", path)
        done = command.run("record", "-p", target.pid, "-d", 0.5, "-o", command.folded, **as_user)
        stacks = read_folded(command.folded)
        whole = [it for it in stacks if {"<module>", "caller", "in_vdso"} <= set(functions(it))]
        assert sum(stacks[it] for it in whole) > 0.9 * stacks.total() and warnings(done) == ""


@pytest.mark.parametrize("flags", [[], [WITH_HOOK]], ids=str)
def test_a_container_that_ends_during_the_recording_has_whole_stacks(lab, flags):
    need(os.geteuid() == 0, "root")
    private = lab.folder / "private"
    private.mkdir()
    script = f'mount -t tmpfs none {private} && cp "$0" {private} && exec {private}/python3.11 "$@"'
    namespaces = ["unshare", "--pid", "--mount-proc", "--kill-child", "sh", "-c", script]
    program = [Path(provisioned("python/debian")).resolve(), PROGRAMS / "profiled.py", "on_request"]
    container = lab.start(*namespaces, *program, env={"PERFTRAMP_DIR": private})
    assert container.read_line() == "1"
    pid = subprocess.check_output(["pgrep", "-P", str(container.pid)]).decode().strip()
    lab.pids.add(1)
    record = [perftramp(), "record", "-p", pid, "-o", "out.folded", *flags]
    recording = lab.start(*record, env={"PERFTRAMP_DIR": private})
    assert "recording process" in recording.read_line(recording.stderr)
    container.write_line()
    container.finish()
    assert warnings(recording.finish()) == ""
    assert (
        weight_under(read_folded(lab.folder / "out.folded"), "<module>", "on_request", "leaf") > 120
    )
