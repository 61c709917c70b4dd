"""Builds the wheel once, and gives the tests their parameters.

A test that takes `version` runs on 3.6-3.11, and one that takes `setup` with each of
`support.lab.SETUPS`, unless it gives them other values. `python` is that version's interpreter,
with the wheel installed.
"""

import os
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

pytest.register_assert_rewrite("support")

from support import install  # noqa: E402
from support.command import Command  # noqa: E402
from support.lab import SETUPS, Lab, Setup, remove_maps_of_descendants  # noqa: E402
from support.perf import Perf  # noqa: E402

STARTED = time.time()


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="also run the longer suite")


def pytest_sessionstart(session):
    if not hasattr(session.config, "workerinput"):
        install.build()


def pytest_sessionfinish(session):
    if not hasattr(session.config, "workerinput"):
        remove_maps_of_descendants(STARTED, time.time())


def given_parameters(test):
    marks = test.iter_markers("parametrize")
    return {name.strip() for mark in marks for name in mark.args[0].split(",")}


def pytest_generate_tests(metafunc):
    given = given_parameters(metafunc.definition)
    for name, values in [("version", install.VERSIONS), ("setup", SETUPS)]:
        if name in metafunc.fixturenames and name not in given:
            metafunc.parametrize(name, values)


def pytest_make_parametrize_id(val):
    return val.name if isinstance(val, Setup) else None


def is_long(item):
    """Of a test that runs on every version with every set-up, the default suite has every other
    pair, as on a chessboard, so that it still meets each version and each set-up."""
    if item.get_closest_marker("long"):
        return True
    if not {"version", "setup"} <= set(item.fixturenames) - given_parameters(item):
        return False
    version, setup = (item.callspec.params[name] for name in ["version", "setup"])
    return (install.VERSIONS.index(version) + SETUPS.index(setup) + len(item.originalname)) % 2 == 1


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--long"):
        config.hook.pytest_deselected(items=[it for it in items if is_long(it)])
        items[:] = [it for it in items if not is_long(it)]


@pytest.fixture
def python(version):
    return install.python_with_wheel(version)


@pytest.fixture
def lab(request, tmp_path):
    # perf inject makes thousands of files, which a disk can take minutes to remove.
    setup = getattr(request.node, "callspec", None) and request.node.callspec.params.get("setup")
    memory = os.statvfs("/dev/shm")
    roomy = memory.f_bavail * memory.f_bsize > 2 << 30 and not memory.f_flag & os.ST_NOEXEC
    with ExitStack() as stack:
        if setup and setup.uses_dump and roomy:
            tmp_path = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")))
        lab = Lab(tmp_path)
        yield lab
        lab.close()
    # Before their ids come round again. Another test may still need the newest.
    remove_maps_of_descendants(STARTED, time.time() - 60)


@pytest.fixture
def perf(lab):
    return Perf(lab)


@pytest.fixture
def command(lab):
    return Command(lab)
