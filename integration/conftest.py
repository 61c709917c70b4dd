"""Builds the wheel once, and gives the tests their parameters.

A test that takes `version` runs once for each version that matrix.txt tags `release`, and one that
takes `setup` runs once for each mode there, unless the test lists its own values. `python` is that
version's interpreter, with the wheel installed. `is_quick` and `is_long` decide which suite a case
belongs to.
"""

import fcntl
import os
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

pytest.register_assert_rewrite("support")

from support import install, machine, matrix  # noqa: E402
from support.clocks import ClockMismatch  # noqa: E402
from support.command import Command  # noqa: E402
from support.lab import SETUPS, Lab, Setup, remove_maps_of_descendants  # noqa: E402
from support.perf import Perf  # noqa: E402

STARTED = time.time()
#: The free space that /dev/shm needs for tests with a jitdump to run there.
JITDUMP_BYTES = 2 << 30
#: Another test may still need a perf map that is younger than this.
RECENT_MAP_SECONDS = 60


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="also run the longer suite")
    parser.addoption("--quick", action="store_true", help="run only the tests in quick.txt")


def pytest_configure(config):
    machine.quick_only = config.getoption("--quick")


def pytest_itemcollected(item):
    """Repeat a failed comparison with a clock, since a virtual machine can pause at any time."""
    # The machines of scripts/test-aarch64 lack the plugin.
    can_repeat = item.config.pluginmanager.has_plugin("rerunfailures")
    if can_repeat and item.get_closest_marker("compares_clocks"):
        item.add_marker(pytest.mark.flaky(reruns=2, only_rerun=f"^{ClockMismatch.__name__}:"))


def pytest_sessionstart(session):
    if not hasattr(session.config, "workerinput"):
        install.build()


def pytest_sessionfinish(session):
    if not hasattr(session.config, "workerinput"):
        remove_maps_of_descendants(STARTED, time.time())


def explicit_parameters(test):
    """Return the names of the parameters for which the test lists its own values."""
    marks = test.iter_markers("parametrize")
    return {name.strip() for mark in marks for name in mark.args[0].split(",")}


def pytest_generate_tests(metafunc):
    explicit = explicit_parameters(metafunc.definition)
    for name, values in [("version", matrix.VERSIONS), ("setup", SETUPS)]:
        if name in metafunc.fixturenames and name not in explicit:
            metafunc.parametrize(name, values)


def pytest_make_parametrize_id(val):
    return val.name if isinstance(val, Setup) else None


def runs_on_every_version(test):
    if "version" not in explicit_parameters(test):
        return True
    lists = [mark.args[1] for mark in test.iter_markers("parametrize") if mark.args[0] == "version"]
    return any(all(version in values for version in matrix.VERSIONS) for values in lists)


def parameters_of(item):
    """Return the values that this case of a test is given, by name."""
    return item.callspec.params if hasattr(item, "callspec") else {}


def rows_used_by(item):
    """Return the rows of matrix.txt for the interpreter and the perf that this case is given."""
    given = parameters_of(item)
    keys = [("python", given.get("version")), ("perf", given.get("build"))]
    return [matrix.ROWS[key] for key in keys if key in matrix.ROWS]


def is_long(item):
    """Return whether only the longer suite runs this case of a test."""
    if item.get_closest_marker("long") or any(row.is_long for row in rows_used_by(item)):
        return True

    given, explicit = parameters_of(item), explicit_parameters(item)
    row = matrix.ROWS.get(("python", given.get("version")))
    mode = given["setup"].name if "setup" in given else None
    is_in_every_mode = mode is not None and "setup" not in explicit
    if row is None or not runs_on_every_version(item):
        return is_in_every_mode and matrix.ROWS["mode", mode].is_long
    if item.get_closest_marker("slow") and "slow-tests" not in row.tags:
        return True
    if is_in_every_mode:
        return mode not in row.default_modes
    return "version" not in explicit and "every-test" not in row.tags


def is_quick(item):
    """Return whether the quick suite runs this case of a test."""
    if f"{item.path.name}::{item.originalname}" not in matrix.QUICK_TESTS or is_long(item):
        return False
    return all(row.suite == "quick" for row in rows_used_by(item))


def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        if config.getoption("--quick"):
            return is_quick(item)
        return config.getoption("--long") or not is_long(item)

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = [item for item in items if is_wanted(item)]


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    matrix.in_quick_test = is_quick(item)


@pytest.fixture
def python(version):
    return install.python_with_wheel(version)


@pytest.fixture
def lab(request, tmp_path):
    # perf inject makes thousands of files. Removing them from a disk can take minutes, so tests
    # with a jitdump run in /dev/shm if that is large enough.
    setup = parameters_of(request.node).get("setup")
    memory = os.statvfs("/dev/shm")
    has_space = memory.f_bavail * memory.f_bsize > JITDUMP_BYTES
    allows_execution = not memory.f_flag & os.ST_NOEXEC
    with ExitStack() as stack:
        if setup and setup.uses_jitdump and has_space and allows_execution:
            tmp_path = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")))
        lab = Lab(tmp_path)
        yield lab
        lab.close()
    # Remove old maps before their process ids are reused.
    remove_maps_of_descendants(STARTED, time.time() - RECENT_MAP_SECONDS)


@pytest.fixture
def perf(lab):
    return Perf(lab)


@pytest.fixture
def command(lab):
    return Command(lab)


@pytest.fixture(autouse=True)
def rerun_alone(request):
    """A comparison of clocks that has failed beside other tests is repeated while none runs."""
    is_rerun = getattr(request.node, "execution_count", 1) > 1
    machine.WORK.mkdir(parents=True, exist_ok=True)
    with open(machine.WORK / "processors.lock", "w") as processors:
        # While a rerun waits, no other test can start.
        with machine.file_lock("next-test"):
            fcntl.flock(processors, fcntl.LOCK_EX if is_rerun else fcntl.LOCK_SH)
        yield
        # A process that a test has forked may still have the descriptor.
        fcntl.flock(processors, fcntl.LOCK_UN)
