"""We take over from the perf support of 3.12 and later, and disturb nothing else of theirs."""

import shutil
from pathlib import Path

import pytest
from support.command import THROUGH_PERF, perftramp, warnings
from support.files import all_qualnames_in_map, names_in_images, names_in_output, qualnames
from support.install import python_without_wheel
from support.lab import DEEP, FLAT, MAP
from support.machine import PROGRAMS
from support.matrix import BUILTIN_JITDUMP, BUILTIN_SUPPORT, HAS_JIT, by_default
from support.perf import assert_nearly_all
from support.preload import library

PROGRAM = PROGRAMS / "builtin_support.py"
BUILTIN = {"PERFTRAMP_BUILTIN": "1"}
#: For recording a program that enables names itself.
OFF = {MAP.variable: None}
every_version = pytest.mark.parametrize("version", BUILTIN_SUPPORT)


@every_version
@pytest.mark.parametrize("route", ["package", "variable", "option", "run"])
def test_the_sys_functions_give_our_implementation_unless_asked_not_to(lab, python, version, route):
    command = {
        "option": [python, "-X", "perf"],
        "run": [perftramp(version), "run", "--", python_without_wheel(version)],
    }.get(route, [python])
    for choice, is_ours in [({}, True), (BUILTIN, False), ({"PERFTRAMP_BUILTIN": " No"}, True)]:
        env = {**choice, **(MAP.env if route == "variable" else {})}
        done = lab.run(*command, PROGRAM, "sys_functions", env=env)
        names = all_qualnames_in_map(done.pid)
        assert (done.result, done.err) == (is_ours, "")
        assert "while_on" in names and "while_off" not in names


@every_version
def test_the_native_library_is_not_loaded_when_the_work_is_left_to_the_interpreter(lab, python):
    state = lab.run(python, PROGRAMS / "state.py", env={**MAP.env, **BUILTIN}).result
    assert (state["loaded"], state["active"]) == (False, True)


@every_version
@pytest.mark.parametrize("env", [{}, MAP.env], ids=["function", "variable"])
def test_the_interpreters_functions_for_the_map_keep_working(lab, python, env):
    done = lab.run(python, PROGRAM, "c_functions", env=env)
    lab.pids.add(done.result)
    entries = [
        [name for name in names_in_output(lab, MAP, pid) if name.endswith("'s entry")]
        for pid in [done.pid, done.result]
    ]
    assert (entries, done.err) == ([["parent's entry"], ["child's entry"]], "")


@pytest.mark.parametrize("version", BUILTIN_JITDUMP)
def test_a_build_with_an_unknown_layout_uses_its_own_support_and_says_so(lab, python):
    done = lab.run(python, "-S", PROGRAM, "unknown_layout", env=MAP.env)
    (warning,) = done.warnings
    assert "unknown layout (free_threaded)" in warning and "own perf support" in warning
    assert (done.result["active"], done.result["images"]) == (True, [])
    assert "while_on" in all_qualnames_in_map(done.pid)


@pytest.mark.parametrize("version", BUILTIN_SUPPORT[:1])
def test_no_support_is_promised_that_the_interpreter_was_built_without(lab, python):
    """So it is for musl, with a wheel for glibc."""
    (lab.folder / "without_support.py").write_text(
        "build_time_vars = {'PY_HAVE_PERF_TRAMPOLINE': 0}"
    )
    shutil.copytree(library(BUILTIN_SUPPORT[0]).parent, lab.folder / "perftramp")
    (lab.folder / "perftramp/_native.so").write_bytes(b"")
    env = {**MAP.env, "PYTHONPATH": lab.folder, "_PYTHON_SYSCONFIGDATA_NAME": "without_support"}
    (warning,) = lab.run(python, "-c", "pass", env=env).warnings
    assert "cannot load the native library" in warning
    assert warning.endswith("Continuing without Python function names.")


@every_version
def test_attach_pauses_the_interpreters_own_support_and_detach_resumes_it(lab, version):
    server = lab.start(python_without_wheel(version), PROGRAM, "waiting", env=MAP.env)

    def call(name):
        server.write_line(name)
        assert server.read_line() == "True"

    call("before")
    lab.run(perftramp(version), "attach", server.pid)
    call("attached")
    assert "own perf support" in lab.run(perftramp(version), "detach", server.pid).err
    call("after")
    assert server.finish().err == ""
    assert {"before", "attached", "after"} <= set(all_qualnames_in_map(server.pid))
    in_images = set(qualnames(names_in_images(lab, server.pid)))
    assert in_images & {"before", "attached", "after"} == {"attached"}


@pytest.mark.parametrize("order", ["class_first", "names_first", "without_type_init"])
@pytest.mark.parametrize("version", by_default("3.13", "3.13t", "3.14", among=BUILTIN_SUPPORT))
def test_a_hot_init_method_has_its_name(perf, python, order):
    perf.record(MAP, python, PROGRAM, "hot_init", order, env=OFF)
    chains = [[name.rpartition(".")[2] for name in it.chain[-3:]] for it in perf.busy_samples()]
    assert_nearly_all(chains, ["make", "__init__", "leaf"])


@every_version
@pytest.mark.parametrize("setup", [DEEP, FLAT])
def test_a_monitoring_tool_sees_the_same_events(lab, python, version, setup):
    expected = lab.run(python_without_wheel(version), PROGRAM, "monitoring").result
    assert len(expected) > 500
    assert lab.run(python, PROGRAM, "monitoring", env=setup.env).result == expected


@pytest.mark.parametrize("version", HAS_JIT)
def test_the_jit_keeps_compiling_and_calls_from_its_code_have_names(perf, python):
    done = perf.record(MAP, python, PROGRAM, "jit", env={**OFF, "PYTHON_JIT": "1"})
    assert (done.result, done.warnings) == (True, [])
    chains = [[name.rpartition(".")[2] for name in it.chain[-1:]] for it in perf.busy_samples()]
    assert_nearly_all(chains, ["callee"])


@every_version
def test_native_recursion_keeps_its_guard_and_most_of_its_depth(lab, python):
    assert lab.run(python, PROGRAM, "native_recursion", env=MAP.env).result > 0.7


@pytest.mark.parametrize("version", by_default("3.15", among=HAS_JIT))
def test_record_says_that_the_jit_is_why_perfs_samples_have_no_names(command, python):
    program = [python, "-c", "def loop():\n for number in range(10**7): number * number\nloop()"]
    done, _ = command.record(program, THROUGH_PERF, env={"PYTHON_JIT": "1"})
    assert "because Python's JIT is enabled" in warnings(done)
    done, _ = command.record(program, THROUGH_PERF, env={"PYTHON_JIT": "0"})
    assert "JIT" not in done.err


@pytest.mark.parametrize("version", BUILTIN_JITDUMP)
@pytest.mark.parametrize("env", [{}, MAP.env], ids=["activated", "variable"])
def test_a_map_that_is_to_persist_is_copied_to_a_child_once(lab, python, env):
    done = lab.run(python, PROGRAM, "persisting_map", env=env)
    lab.pids.add(done.result)
    parents, childs = [Path(f"/tmp/perf-{pid}.map").read_text() for pid in [done.pid, done.result]]
    assert parents.count("parent's entry") == 1 and "child's entry" not in parents
    assert childs.count("child's entry") == 1
