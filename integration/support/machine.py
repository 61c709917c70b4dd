"""What tests need of this machine: folders, tools, and what scripts/provision has set up."""

import fcntl
import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from .matrix import OWN_PYTHON

ROOT = Path(__file__).resolve().parents[2]
PROGRAMS = ROOT / "integration/programs"
WORK = ROOT / "target/integration"
CACHE = Path(
    os.environ.get("PERFTRAMP_TEST_CACHE")
    or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "perftramp-dev"
)
#: Put before a command, this keeps it on one CPU, which is always the same.
ON_ONE_CPU = ["taskset", "--cpu-list", max(os.sched_getaffinity(0))]
#: Whether only the quick suite runs. conftest.py sets it.
quick_only = False


def need(condition, what):
    """Skip the test without `condition`, or fail it under CI=true."""
    if not condition:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {what}")


def refuse_in_quick_suite(name):
    """Fail even where the matrix is installed, so that the quick suite never comes to need it."""
    if quick_only and name not in (f"python/{OWN_PYTHON}", "perf/system"):
        pytest.fail(f"a test in quick.txt must not use {name}")


def provisioned(name):
    """Return the path of something that scripts/provision has installed, such as python/3.9."""
    refuse_in_quick_suite(name)
    link = CACHE / name
    need(link.exists(), f"{name}, which scripts/provision --matrix sets up")
    return Path(os.readlink(link))


def run_tool(command, **options):
    """Run a tool that must succeed, and return its output."""
    options.setdefault("timeout", 900)
    done = subprocess.run(
        command, capture_output=True, encoding="utf-8", errors="surrogateescape", **options
    )
    assert done.returncode == 0, f"{command} failed:\n{done.stdout[-3000:]}{done.stderr[-3000:]}"
    return done.stdout


@contextmanager
def file_lock(name):
    """Hold a lock, so that parallel test processes do not do the same set-up at once."""
    WORK.mkdir(parents=True, exist_ok=True)
    with open(WORK / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
