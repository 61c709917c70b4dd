"""A forked child gets its own files and fully named stacks, and leaves its parent's alone."""

import pytest
from support.files import names_in_images, names_in_output, qualnames
from support.install import PROGRAMS, python_with_wheel
from support.lab import NO_IMAGE
from support.perf import assert_nearly_all

FORKING = PROGRAMS / "forking.py"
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
def test_a_child_is_fully_named_in_files_of_its_own(lab, perf, python, setup, record, how):
    pids = record(lab, perf, python, setup, how)
    assert_nearly_all([it.chain for it in perf.busy()], CHAIN)
    parent, child = (
        qualnames(names_in_output(lab, setup, pids[who]) + names_in_images(lab, pids[who]))
        for who in ["parent", "child"]
    )
    assert "only_in_parent" in parent and "only_in_child" not in parent
    assert set(CHAIN) <= set(child) and "only_in_parent" not in child


@pytest.mark.parametrize("record", RECORDERS)
def test_the_map_alone_names_a_child(lab, perf, record):
    record(lab, perf, python_with_wheel("frame-pointers"), NO_IMAGE, "os")
    assert_nearly_all([it.chain for it in perf.busy()], CHAIN)
