"""Tools that unwind from a process's memory get every frame, though perf follows the call tree."""

import re

import pytest
from support.install import python_with_wheel
from support.lab import DEEP, MAP
from support.machine import PROGRAMS
from support.matrix import by_default

DEPTH = 40
pytestmark = [
    pytest.mark.parametrize("version", by_default("3.11", among=["3.9", "3.11", "3.13"])),
    pytest.mark.parametrize("setup", [MAP, DEEP]),
]


@pytest.fixture
def tools():
    return python_with_wheel("3.11", "py-spy==0.4.4", "pystack").parent


@pytest.fixture
def process(lab, python, setup):
    process = lab.start(python, PROGRAMS / "waiting_deep.py", DEPTH, env=setup.env)
    assert process.read_line() == "deep"
    return process


def assert_whole(output):
    """Each level calls the next through libffi."""
    lines = [line for line in output.splitlines() if "py::" not in line]
    assert sum("descend" in line and "waiting_deep.py" in line for line in lines) == DEPTH + 1
    assert sum(re.search(r"\bffi_call\b", line) is not None for line in lines) == DEPTH
    assert any("<module>" in line for line in lines)


def test_py_spy_dumps_native_frames(lab, tools, process):
    assert_whole(lab.run(tools / "py-spy", "dump", "--native", "--pid", process.pid).out)


def test_pystack_shows_native_frames(lab, tools, process):
    assert_whole(lab.run(tools / "pystack", "remote", "--native", process.pid).out)


def test_pystack_shows_native_frames_of_a_core_file(lab, tools, python, process):
    lab.run("gdb", "-batch", "-nx", "-readnever", "-p", process.pid, "-ex", "gcore core")
    assert_whole(lab.run(tools / "pystack", "core", "--native", "core", python).out)
