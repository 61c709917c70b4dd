"""Unmodified perf shows the stack of Python functions."""

import os
import re
import tempfile

import pytest
from support.compiler import compiled
from support.files import read_map
from support.install import python_with_wheel
from support.lab import (
    DEEP,
    FRAME_POINTERS,
    JITDUMP,
    MAP,
    MIXED,
    NO_IMAGE,
    SETUPS,
    cases_of,
    map_path,
)
from support.machine import PROGRAMS, ROOT, run_tool
from support.matrix import INTERPRETERS, PERF_BUILDS, by_default
from support.perf import Perf, assert_nearly_all, seen_after_attaching

CHAIN = PROGRAMS / "chain.py"
EXPECTED = [
    *(
        f"py::{name}:{CHAIN}"
        for name in ["<module>", "Cart.total", "Cart.prices", "outer", "outer.<locals>.inner"]
    ),
    f"py::leaf:{PROGRAMS / 'leaf.py'}",
]


@pytest.mark.parametrize("build", PERF_BUILDS)
@pytest.mark.parametrize("version", INTERPRETERS)
def test_samples_of_a_busy_function_have_all_its_callers(
    lab, build, python, setup, record_property
):
    perf = Perf(lab, build)
    # The default folder is the only one where libdw finds jitted code.
    env = {"PERFTRAMP_DIR": None} if build == "libdw" or not setup.uses_jitdump else {}
    done = perf.record(setup, python, CHAIN, env=env)
    samples = perf.busy_samples()
    lab.pids.update(it.pid for it in samples)
    record_property("share", assert_nearly_all([it.python for it in samples], EXPECTED))
    assert done.warnings == []


@pytest.mark.parametrize("setup", [FRAME_POINTERS, NO_IMAGE])
def test_frame_pointers_give_all_the_callers(lab, perf, setup, record_property):
    perf.record(setup, python_with_wheel("frame-pointers"), CHAIN)
    record_property("share", assert_nearly_all([it.python for it in perf.busy_samples()], EXPECTED))
    assert any(lab.files.iterdir()) == (setup != NO_IMAGE)


@pytest.mark.parametrize("version", by_default("3.6", "3.11", "3.14t"))
def test_native_frames_appear_between_the_python_ones(perf, python):
    perf.record(MIXED, python, CHAIN)
    frames = [it.frames for it in perf.busy_samples() if it.python == EXPECTED][0]
    between = frames[frames.index(EXPECTED[1]) + 1 : frames.index(EXPECTED[2])]
    assert between[0] == "_PyEval_EvalFrameDefault"
    assert any(frame.startswith("builtin_sum") for frame in between)
    assert not any("perftramp" in frame for frame in frames), "the hook leaves no frame"
    assert frames[0] == "_start"


@pytest.mark.parametrize("version", INTERPRETERS)
@pytest.mark.slow
def test_a_second_recording_of_a_running_process_names_newer_functions(lab, perf, python, setup):
    server = lab.start(python, PROGRAMS / "server.py", env=setup.env)
    server.read_line()
    # perf copies files into its cache under HOME when it cannot link them.
    other = "/tmp" if lab.files.is_relative_to("/dev/shm") else "/dev/shm"
    with tempfile.TemporaryDirectory(dir=other) as home:
        assert os.stat(home).st_dev != lab.files.stat().st_dev
        for name, env in [("first", {"HOME": home}), ("second", {"HOME": home}), ("third", {})]:
            with perf.attached(setup, server.pid, env):
                server.write_line(name)
                server.read_line()
            chains = [it.chain for it in perf.busy_samples(env=env)]
            older_copy = "serve" if name == "first" else "leaf"
            chain = ["<module>", "serve", name, "leaf"]
            assert_nearly_all(chains, seen_after_attaching(setup, chain, older_copy))


@pytest.mark.slow
def test_each_thread_has_its_own_stack(perf, python, setup):
    perf.record(setup, python, PROGRAMS / "threads.py")
    samples, found = perf.busy_samples(), set()
    for thread in {it.tid for it in samples}:
        chains = [it.chain for it in samples if it.tid == thread]
        side = "left" if "left" in chains[len(chains) // 2] else "right"
        start = ["Thread._bootstrap", "Thread._bootstrap_inner", "Thread.run"]
        assert_nearly_all(chains, [*start, side, "leaf"])
        found.add(side)
    assert found == {"left", "right"}


def record_callback_example(perf, python, version, setup):
    module = compiled(ROOT / "examples/callback/integrator.cpp", version)
    script = ROOT / "examples/callback/signal_energy.py"
    event = ("-e", "cpu-clock", "-F", "199")
    perf.record(setup, python, script, env={"PYTHONPATH": module.parent}, event=event)
    return script


@pytest.mark.parametrize("setup", [MAP, MIXED, JITDUMP])
def test_the_example_interleaves_python_and_cpp(perf, python, version, setup):
    record_callback_example(perf, python, version, setup)
    inside = [it for it in perf.samples() if "SquareWave.power" in it.chain]
    pattern = r"py::([^:]+):.*|(numerics::[\w:]+).*"
    found = [
        [match[1] or match[2] for frame in it.frames if (match := re.fullmatch(pattern, frame))]
        for it in inside
    ]
    cpp = ["numerics::Simpson::integrate", "numerics::Simpson::sample"]
    assert_nearly_all(
        found, ["<module>", "main", "SquareWave.energy", *cpp, "SquareWave.power"], 20
    )


# addr2line takes minutes on an interpreter with debug information, which this one lacks.
@pytest.mark.parametrize("version", ["frame-pointers"])
def test_inject_gives_the_source_file_and_line(perf, python, version):
    script = record_callback_example(perf, python, version, JITDUMP)
    line = script.read_text().splitlines().index("    def power(self, time: float) -> float:") + 1
    text = perf.read("script", "--no-inline", "--full-source-path", "-F", "ip,sym,srcline")
    places = re.findall(r"py::SquareWave\.power:.*\n\s*(.*)", text)
    assert places and set(places) == {f"{script}:{line}"}


@pytest.mark.parametrize("build", PERF_BUILDS)
@pytest.mark.parametrize("version", ["3.9"])
@pytest.mark.parametrize("setup", cases_of([it for it in SETUPS if not it.uses_jitdump]))
def test_the_image_unwinds_from_every_instruction(lab, build, python, setup):
    if (build, setup.name) == ("libdw", "flat"):
        pytest.skip("libdw leaves out the caller, whose copy is older than the recording")
    program = lab.start(python, PROGRAMS / "looping.py", env=setup.env)
    program.read_line()
    (start,) = [at for at, _, name in read_map(map_path(program.pid)) if "::callee:" in name]
    perf = Perf(lab, build)
    expected = seen_after_attaching(setup, ["<module>", "main", "caller", "callee"], "caller")
    for address in instructions_at(program.pid, start):
        with perf.attached(setup, program.pid, event=("-e", f"mem:{address:#x}:x", "-c", "1")):
            program.write_line()
            program.read_line()
        chains = [it.chain for it in perf.samples()]
        assert chains == [expected] * 3, address - start


def instructions_at(pid, start):
    """The address of each instruction up to the first `ret`, as objdump decodes them."""
    with open(f"/proc/{pid}/mem", "rb") as memory, tempfile.NamedTemporaryFile() as code:
        code.write(os.pread(memory.fileno(), 32, start))
        code.flush()
        listing = run_tool(["objdump", "-D", "-b", "binary", "-m", "i386:x86-64", code.name])
    offsets = re.findall(r"^ +([0-9a-f]+):\t", listing[: listing.index("ret")], re.M)
    assert len(offsets) >= 5
    return [start + int(offset, 16) for offset in offsets]


def test_when_disabled_there_are_no_files_and_no_python_names(lab, perf, python):
    perf.record(MAP, python, CHAIN, env={"PYTHONPERFSUPPORT": None})
    samples = perf.busy_samples()
    assert len(samples) > 50 and "py::" not in perf.read("script", "--no-inline")
    assert not lab.has_written(map_path(samples[0].pid)) and list(lab.files.iterdir()) == []


def test_the_pure_python_example_shows_in_perf_report(perf):
    script = ROOT / "examples/shop.py"
    perf.record(MAP, python_with_wheel("debian"), script, event=("-e", "cpu-clock", "-F", "199"))
    report = perf.read("report", "--stdio", "--no-inline", "-g", "none")
    assert f"py::Cart.total:{script}" in report


@pytest.mark.parametrize("build", PERF_BUILDS)
@pytest.mark.parametrize("version", ["3.8"])
@pytest.mark.parametrize("setup", cases_of([MAP, MIXED, DEEP]))
def test_a_stack_can_pass_through_several_images(lab, build, python, setup):
    perf = Perf(lab, build)
    perf.record(setup, python, PROGRAMS / "hostile.py", "across_several_images")
    assert len(list(lab.files.glob("*.so"))) == 3
    chain = ["<module>", "run_named", "across_several_images", "middle", "last", "leaf"]
    assert_nearly_all([it.chain for it in perf.busy_samples()], chain)
