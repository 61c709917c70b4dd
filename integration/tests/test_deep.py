"""Deep mode shows every Python caller at any depth, optionally with line numbers."""

import json
import re
import resource

import pytest
from support.callgrind import per_call
from support.compiler import compiled
from support.install import python_with_tools, python_with_wheel
from support.lab import DEEP, FRAME_POINTERS, JITDUMP, LINES, Setup
from support.machine import PROGRAMS
from support.matrix import INTERPRETERS, PERF_BUILDS, VERSIONS, by_default
from support.perf import Perf, assert_nearly_all

DESCENT = PROGRAMS / "descent.py"
LEAF = ["leaf", str(PROGRAMS / "leaf.py"), 7]
UNKNOWN_CALLERS = "py::<unknown callers>:<perftramp>"
MARKER = "py::<more callers>:<perftramp>"


def source_locations(sample):
    """Return [unqualified name, file, line] for each frame, from the outermost to the innermost
    Python one. Any other frame among them, such as [unknown], is kept as it is."""
    count = max((at + 1 for at, it in enumerate(sample.frames) if it.startswith("py::")), default=0)
    frames = sample.frames[:count]
    matches = [
        (frame, re.fullmatch(r"py::(?:.*\.)?([^:.]+):(.*):(\d+)", frame)) for frame in frames
    ]
    return [[it[1], it[2], int(it[3])] if it else frame for frame, it in matches]


def enlarge_stack():
    """From 3.14 on, 900 calls do not fit the part of the usual stack that has names."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_STACK)
    resource.setrlimit(resource.RLIMIT_STACK, (16 << 20, hard_limit))


@pytest.mark.parametrize("build", PERF_BUILDS)
@pytest.mark.parametrize("version", INTERPRETERS)
@pytest.mark.parametrize("depth", by_default(900, among=[10, 100, 900]))
@pytest.mark.slow
def test_the_stack_is_the_one_that_traceback_gives(lab, build, python, depth, record_property):
    perf = Perf(lab, build)
    event = ("-e", "cpu-clock", "-F", "499")
    room = {"env": {"PERFTRAMP_STACK_KB": "2048"}, "preexec_fn": enlarge_stack}
    expected = [*perf.record(LINES, python, DESCENT, depth, event=event, **room).result, LEAF]
    assert depth <= len(expected) <= depth + 1
    samples = perf.busy_samples(*(["--max-stack", "1000"] if depth == 900 else []))
    record_property("share", assert_nearly_all([source_locations(it) for it in samples], expected))
    below = ["".join(it.frames[len(expected) :]) for it in samples]
    assert_nearly_all([it.startswith("_PyEval_EvalFrameDefault") for it in below], True)


@pytest.mark.parametrize("how", ["late", "fork"])
def test_frames_from_before_activation_or_a_fork_are_callers_too(perf, python, how):
    env = {LINES.variable: None} if how == "late" else {}
    expected = [*perf.record(LINES, python, DESCENT, 60, how, env=env).result, LEAF]
    assert_nearly_all([source_locations(it) for it in perf.busy_samples()], expected)


@pytest.mark.parametrize("build", by_default("system", among=PERF_BUILDS))
@pytest.mark.parametrize("version", [*VERSIONS, "debian"])
@pytest.mark.parametrize(
    "seed", [1, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(2, 6))]
)
@pytest.mark.slow
def test_random_call_graphs_give_exactly_the_interpreters_stacks(lab, build, version, seed):
    python = python_with_tools(version)
    env = {**LINES.env, "PYTHONPATH": compiled(PROGRAMS / "hooks.c", version).parent}
    program, perf = lab.start(python, PROGRAMS / "call_graphs.py", seed, env=env), Perf(lab, build)
    probe = ("-e", f"mem:{int(program.read_line()):#x}:x", "-c", "1", "-m", "1024")
    with perf.attached(LINES, program.pid, event=probe):
        program.write_line()
        program.read_line()
    expected = json.loads(program.finish().out)
    assert len({str(it) for it in expected}) > 100
    found = [source_locations(it) for it in perf.samples("--max-stack", "1000")]
    for index, stack in enumerate(found):
        # These versions unlink callers during a throw, and reactivating then loses them.
        if version in ("3.9", "3.10") and stack[0] == UNKNOWN_CALLERS and stack[1][0] == "waiting":
            expected[index][: 1 - len(stack)] = [UNKNOWN_CALLERS]
    assert found == expected


@pytest.mark.parametrize("version", INTERPRETERS)
@pytest.mark.parametrize("setup", [DEEP, pytest.param(LINES, marks=pytest.mark.long)])
def test_a_handler_of_a_thrown_exception_shows_its_awaiters_and_callers(lab, perf, python, setup):
    program = lab.start(python, PROGRAMS / "thrown.py", env=setup.env)
    probe = ("-e", f"mem:{int(program.read_line()):#x}:x", "-c", "1")
    with perf.attached(setup, program.pid, event=probe):
        program.write_line()
        program.read_line()
    found = [[name.rpartition(".")[2] for name in it.chain] for it in perf.samples()]
    assert found == program.finish().result


@pytest.mark.parametrize("version", by_default("3.11", "3.12", "3.13"))
def test_names_can_be_enabled_under_a_throw_that_has_started_without_them(lab, python):
    assert lab.run(python, PROGRAMS / "unnamed_throw.py").out == "done\n"


@pytest.mark.parametrize("build", PERF_BUILDS)
@pytest.mark.parametrize("version", by_default("3.6", "3.14t"))
@pytest.mark.parametrize("setup", [DEEP, pytest.param(LINES, marks=pytest.mark.long)])
def test_django_stacks_reach_the_module(lab, build, version, setup, record_property):
    script = PROGRAMS / "django_loop.py"
    program = lab.start(python_with_wheel(version, "django"), script, 1.1, env=setup.env)
    perf = Perf(lab, build)
    with perf.attached(setup, program.read_line()):
        program.write_line()
        program.read_line()
    samples = perf.samples()
    roots = [it.frames[0].startswith(f"py::<module>:{script}") for it in samples if it.python]
    size = perf.data.stat().st_size / len(samples) * 1000
    record_property("share", assert_nearly_all(roots, True, at_least=500))
    record_property("with Python", len(roots) / len(samples))
    record_property("bytes", size)
    assert len(roots) > 0.85 * len(samples), "too many stacks have no Python frame at all"
    assert size < 3e6 and max(len(it.python) for it in samples) > 48


def test_past_the_node_limit_only_new_paths_end_in_a_marker(perf, python):
    done = perf.record(
        DEEP, python, PROGRAMS / "many_paths.py", env={"PERFTRAMP_MAX_NODES": "3000"}
    )
    (warning,) = done.warnings
    assert "PERFTRAMP_MAX_NODES" in warning
    samples = perf.busy_samples()
    part = len(samples) * 2 // 5
    assert_nearly_all([it.frames[:2] for it in samples[:part]], [MARKER, f"py::leaf:{LEAF[1]}"])
    assert_nearly_all([it.chain for it in samples[-part:]], ["<module>", "known", "leaf"])


@pytest.mark.long
@pytest.mark.parametrize("version", ["3.7"])
def test_many_callees_cost_no_more_than_a_few(lab, version, record_property):
    few, many = (per_call(lab, version, ["lines"], f"calls:{it}")["lines"] for it in (10, 10000))
    record_property("instructions", [few, many])
    assert many <= few * 1.01


def test_frame_pointers_still_give_the_true_stack(perf):
    setup = Setup("deep-fp", settings=DEEP.settings, record=FRAME_POINTERS.record)
    perf.record(setup, python_with_wheel("frame-pointers"), PROGRAMS / "chain.py")
    found = [
        (it.chain[:3], "builtin_sum" in it.frames, "Py_RunMain" in it.frames)
        for it in perf.busy_samples()
    ]
    assert_nearly_all(found, (["<module>", "Cart.total", "Cart.prices"], True, True))


@pytest.mark.parametrize(
    "env, cause",
    [
        (JITDUMP.env, "jitdump"),
        ({"PERFTRAMP_IMAGE": "0"}, "PERFTRAMP_IMAGE"),
        ({"PERFTRAMP_DIR": "/no/such/folder"}, "/no/such/folder"),
    ],
)
def test_deep_mode_falls_back_to_mixed_with_one_warning(lab, python, env, cause):
    done = lab.run(python, PROGRAMS / "status.py", env={**LINES.env, **env})
    (warning,) = done.err.splitlines()
    assert cause in warning and "mixed" in warning
    assert done.result.items() >= {"active": True, "mode": "mixed", "lines": False}.items()
