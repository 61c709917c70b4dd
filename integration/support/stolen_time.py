"""A pytest plugin that repeats a measurement which a virtual machine's host has disturbed.

While the host runs something else, perf's clock and the elapsed time advance, but the CPU time that
the kernel gives a thread does not. A test that compares them is marked `compares_clocks`.
"""

import os
from pathlib import Path

import pytest

#: Less than this is well within every such test's tolerance.
MIN_STOLEN_SECONDS = 0.02
MAX_REPEATS = 3
STOLEN_AT_START = pytest.StashKey[float]()


def stolen_seconds():
    """Return the time that the host has taken from all processors since the machine started."""
    return int(Path("/proc/stat").read_text().split()[8]) / os.sysconf("SC_CLK_TCK")


def pytest_runtest_setup(item):
    item.stash[STOLEN_AT_START] = stolen_seconds()


def pytest_itemcollected(item):
    def was_disturbed(_error):
        return stolen_seconds() - item.stash[STOLEN_AT_START] >= MIN_STOLEN_SECONDS

    # The machines of scripts/test-aarch64 have no stolen time, and lack the plugin.
    can_repeat = item.config.pluginmanager.has_plugin("rerunfailures")
    if can_repeat and item.get_closest_marker("compares_clocks"):
        item.add_marker(pytest.mark.flaky(reruns=MAX_REPEATS, condition=was_disturbed))
