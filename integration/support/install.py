"""Builds the wheel, and installs it into a virtual environment for each interpreter."""

import hashlib
import os
import shutil
import sys
from functools import cache
from pathlib import Path

from .machine import ROOT, WORK, file_lock, need, provisioned, refuse_in_quick_suite, run_tool
from .matrix import PYTHON_2

#: In the aarch64 virtual machine, a folder into which the wheel has been installed beforehand.
PREINSTALLED = os.environ.get("PERFTRAMP_TEST_PREINSTALLED")


def build_wheel():
    """Build the wheel from the checkout as it is, or take the one in PERFTRAMP_TEST_WHEEL."""
    folder, given = WORK / "wheel", os.environ.get("PERFTRAMP_TEST_WHEEL")
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    if given:
        # The pip that comes with 3.6 rejects manylinux2014, but checks only the file's name.
        shutil.copy(given, folder / (Path(given).name.rpartition("-")[0] + "-linux_x86_64.whl"))
    else:
        pip_wheel = [sys.executable, "-m", "pip", "wheel", "--no-build-isolation", "--no-deps"]
        run_tool([*pip_wheel, "-w", folder, ROOT], env={**os.environ, "SOURCE_DATE_EPOCH": "1"})


def build():
    """Build the wheel and the helper programs."""
    if PREINSTALLED:
        return
    build_wheel()
    run_tool(["cargo", "build", "--locked", "-p", "perftramp-integration"], cwd=ROOT)


def wheel():
    (path,) = (WORK / "wheel").glob("*.whl")
    return path


def _python_2_environment(name, folder):
    """Python 2 has no `venv`. So this copies the interpreter, and links its library beside it."""
    base = provisioned(f"python/{name}").resolve()
    shutil.rmtree(folder, ignore_errors=True)
    (folder / "bin").mkdir(parents=True)
    (folder / "lib/python2.7").mkdir(parents=True)
    shutil.copy(base, folder / "bin/python")
    for pattern in ["include", "lib/*.so*", "lib/python2.7/*"]:
        for path in base.parents[1].glob(pattern):
            if not path.name.endswith("-packages"):
                (folder / path.relative_to(base.parents[1])).symlink_to(path)


def _install_wheel(name, python):
    pip = [python, "-m", "pip", "install", "--force-reinstall"]
    if name in PYTHON_2:
        # Debian's build has no pip of its own.
        target = run_tool([python, "-c", "import site; print(site.getsitepackages()[0])"]).strip()
        pip = [provisioned("python/2.7"), *pip[1:], "--upgrade", "--target", target]
    run_tool([*pip, "--no-index", wheel()])


def _environment(name, folder, packages=()):
    """Create a virtual environment with `packages` from PyPI. The caller holds a `file_lock`."""
    refuse_in_quick_suite(f"python/{name}")
    python, stamp = folder / "bin/python", folder / "made"
    if not stamp.exists():
        if name in PYTHON_2:
            _python_2_environment(name, folder)
        else:
            run_tool([provisioned(f"python/{name}"), "-m", "venv", "--clear", folder])
        if packages:
            run_tool([python, "-m", "pip", "install", "--upgrade", "pip", "wheel"])
            run_tool([python, "-m", "pip", "install", "--prefer-binary", *packages])
        stamp.touch()
    return python


def _environment_without_pip(name, folder):
    """Create a virtual environment with a copy of PREINSTALLED. pip is too slow under emulation."""
    run_tool([provisioned(f"python/{name}"), "-m", "venv", "--clear", "--without-pip", folder])
    (packages,) = folder.glob("lib/*/site-packages")
    shutil.copytree(PREINSTALLED, packages, dirs_exist_ok=True)
    shutil.move(packages / "bin/perftramp", folder / "bin")
    return folder / "bin/python"


def python_without_wheel(name):
    with file_lock(f"bare-{name}"):
        return _environment(name, WORK / "envs" / f"bare-{name}")


def python_with_empty_pth(name):
    """Return an interpreter whose only addition is a .pth file that imports an empty module."""
    with file_lock(f"empty-pth-{name}"):
        python = _environment(name, WORK / "envs" / f"empty-pth-{name}")
        (packages,) = python.parent.parent.glob("lib/*/site-packages")
        (packages / "_empty_module.py").touch()
        (packages / "empty.pth").write_text("import _empty_module\n")
    return python


@cache
def python_with_wheel(name, *packages, label=""):
    """Return the interpreter of an environment that has the wheel, and `packages` from PyPI."""
    folder = WORK / "envs" / (label + "+".join([name, *packages]))
    if PREINSTALLED:
        need(not packages, "a network, which the virtual machine does not have")
        return _environment_without_pip(name, folder)
    stamp, digest = folder / "installed-wheel", hashlib.sha256(wheel().read_bytes()).hexdigest()
    with file_lock(folder.name):
        python = _environment(name, folder, packages)
        if not stamp.exists() or stamp.read_text() != digest:
            _install_wheel(name, python)
            stamp.write_text(digest)
    return python


def python_with_tools(name):
    """Return an interpreter with the wheel, coverage, debugpy, greenlet and perhaps gevent."""
    return python_with_wheel(
        name, "coverage", "debugpy", "gevent" if has_gevent(name) else "greenlet"
    )


def has_gevent(name):
    """It needs cffi, which refuses to build for free-threaded 3.13."""
    return not (name.startswith("3.13") and name.endswith("t"))
