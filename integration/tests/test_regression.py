"""A few minutes of CPython's own tests. scripts/regression runs them all."""

import pytest
from support import regression
from support.install import python_without_wheel
from support.lab import MAP, SETUPS
from support.matrix import VERSIONS

FILES = ["test_generators", "test_coroutines", "test_exceptions", "test_sys_settrace"]
FILES += ["test_threading", "test_fork1", "test_gc"]
#: These take CPython's tests from a row of the longer suite.
LACK_TESTS = ["3.13t", "3.14", "3.14t", "3.15"]
#: Each file runs once on each version, and takes the modes in rotation. So it runs in every mode
#: too, but not in every combination of the two. The default suite has every fifth case.
CASES = [
    pytest.param(
        file,
        version,
        SETUPS[(row + column) % len(SETUPS)],
        marks=[pytest.mark.long] if (row + column) % 5 or version in LACK_TESTS else [],
    )
    for row, file in enumerate(FILES)
    for column, version in enumerate(VERSIONS)
]


@pytest.mark.parametrize("file, version, setup", CASES)
def test_nothing_fails_only_when_enabled(python, file, version, setup):
    plain_python = python_without_wheel(version)
    regressed, _, _, output = regression.compare(python, plain_python, version, file, setup.env)
    assert regressed == set(), output[-5000:]
    assert "\nRan " in output


@pytest.mark.parametrize("version", ["3.11"])
def test_a_failure_that_perftramp_causes_is_noticed(python, version):
    plain_python = python_without_wheel(version)
    _, expected, _, _ = regression.compare(python, plain_python, version, "test_dis", MAP.env)
    assert "test.test_dis.DisTests.test_loop_quicken" in expected
