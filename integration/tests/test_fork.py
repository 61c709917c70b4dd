"""A forked child gets its own files and complete stacks, and does not change its parent's."""

import pytest
from support.files import names_in_images, names_in_output, qualnames
from support.install import python_with_wheel
from support.lab import DEEP, JITDUMP, MAP, NO_IMAGE, SETUPS, cases_of, map_path
from support.machine import PROGRAMS
from support.matrix import OWN_PYTHON, by_default
from support.perf import assert_nearly_all

FORKING = PROGRAMS / "forking.py"
HOSTILE = PROGRAMS / "hostile.py"
CHAIN = ["<module>", "first", "second", "third", "only_in_child", "leaf"]


def record_from_launch(lab, perf, python, setup, how):
    return perf.record(setup, python, FORKING, how).result


def record_running_child(lab, perf, python, setup, how):
    parent = lab.start(python, FORKING, how, "wait", env=setup.env)
    with perf.attached(setup, parent.read_line()):
        parent.write_line()
        parent.read_line()
    return parent.finish().result


RECORDERS = [record_from_launch, record_running_child]


@pytest.mark.parametrize("how", ["os", "libc"])
@pytest.mark.parametrize("record", RECORDERS)
@pytest.mark.slow
def test_a_child_has_complete_stacks_and_its_own_files(lab, perf, python, setup, record, how):
    pids = record(lab, perf, python, setup, how)
    assert_nearly_all([it.chain for it in perf.busy_samples()], CHAIN)
    parent, child = (
        qualnames(names_in_output(lab, setup, pids[who]) + names_in_images(lab, pids[who]))
        for who in ["parent", "child"]
    )
    assert "only_in_parent" in parent and "only_in_child" not in parent
    assert set(CHAIN) <= set(child) and "only_in_parent" not in child


@pytest.mark.parametrize("setup", [MAP, JITDUMP])
def test_a_child_of_the_machines_own_python_has_complete_stacks(lab, perf, setup):
    record_from_launch(lab, perf, python_with_wheel(OWN_PYTHON), setup, "os")
    assert_nearly_all([it.chain for it in perf.busy_samples()], CHAIN)


@pytest.mark.parametrize("record", RECORDERS)
def test_the_perf_map_alone_gives_a_child_function_names(lab, perf, record):
    record(lab, perf, python_with_wheel("frame-pointers"), NO_IMAGE, "os")
    assert_nearly_all([it.chain for it in perf.busy_samples()], CHAIN)


@pytest.mark.parametrize("version", by_default("3.11"))
@pytest.mark.parametrize("setup", by_default(DEEP, among=SETUPS))
def test_names_survive_300_nested_forks(lab, python, setup):
    done = lab.run(python, HOSTILE, "generations", env=setup.env)
    names = qualnames(names_in_output(lab, setup, done.result["pid"]))
    assert {f"generation_{number}" for number in range(300)} <= set(names)
    assert (done.result["active"], done.err) == (True, "")


@pytest.mark.parametrize("version", ["3.9"])
@pytest.mark.long
def test_the_stack_is_complete_after_300_nested_forks(perf, python, setup):
    perf.record(setup, python, HOSTILE, "generations")
    chain = ["<module>", "run_named", "generations", "last", "leaf"]
    assert_nearly_all([it.chain for it in perf.busy_samples()], chain)


@pytest.mark.parametrize("how", ["fork_while_registering", "raw_fork_system_call"])
def test_children_never_write_to_their_parents_files(lab, python, setup, how):
    done = lab.run(python, HOSTILE, how, env=setup.env)
    parent = names_in_output(lab, setup, done.pid) + names_in_images(lab, done.pid)
    assert "in_child" not in qualnames(parent) and done.err == ""
    for child in done.result:
        assert {how, "in_child"} <= set(qualnames(names_in_output(lab, setup, child)))


@pytest.mark.slow
def test_children_that_exec_get_no_files_and_no_descriptors(lab, python, setup):
    done = lab.run(python, HOSTILE, "subprocesses", env=setup.env)
    assert all(f"-{done.pid}" in path.name for path in lab.files.iterdir())
    assert not any(lab.has_written(map_path(child)) for child in done.result["children"])
    assert f"-{done.pid}" not in done.result["descriptors"]


@pytest.mark.parametrize("setup", cases_of([it for it in SETUPS if not it.uses_jitdump]))
def test_with_images_a_child_that_runs_nothing_new_makes_no_files(lab, python, setup):
    child = lab.run(python, HOSTILE, "fork_then_exec", env=setup.env).result
    assert not lab.has_written(map_path(child)) and not list(lab.files.glob(f"*-{child}-*"))


def test_precompiled_code_needs_no_new_name_in_a_child(lab, python, setup):
    done = lab.run(python, HOSTILE, "precompiled", env=setup.env)
    names = qualnames(names_in_output(lab, setup, done.pid))
    assert {"TextWrapper._wrap_chunks", "call_new"} <= set(names)
    assert "JSONEncoder.iterencode.<locals>.floatstr" in names, "a nested function"
    assert "JSONDecoder.raw_decode" in names
    assert done.result["new_in_child"] == 0 and done.result["counts"][1:3] == [3, 1]
    assert "JSONEncoder.iterencode" in names, "from a submodule"
    assert lab.run(python, HOSTILE, "precompiled").result["counts"] == [0] * 4
