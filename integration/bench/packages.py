"""Installs py-spy and the workloads' packages on first use, each into a folder of its own."""

import re
import shutil
import sys
from pathlib import Path

from support.install import python_with_wheel
from support.machine import WORK, run_tool

# Django 4.2 where possible, so that results are comparable. Python 3.6 and 3.7 get Django 3.2.
DJANGO = "django<5"
# The newest that has a wheel for each Python: no single release has one for both 3.6 and 3.15.
NUMPY = "numpy<3"
SYMPY = "sympy==1.12"
PANDAS = "pandas<4"
PYTEST = "pytest<10"
PYPERFORMANCE = "pyperformance==1.14.0"
BLACK = "black==24.8.0"
PY_SPY = "py-spy==0.4.4"
PYSTACK = "pystack==1.7.2"
PYINSTRUMENT = "pyinstrument==5.1.4"


def _installed(name: str, python: object, *arguments: str) -> Path:
    folder = WORK / "packages" / name
    stamp = folder / "made"
    if not stamp.exists() or stamp.read_text() != repr(arguments):
        shutil.rmtree(folder, ignore_errors=True)
        run_tool([python, "-m", "pip", "install", "--no-compile", "--target", folder, *arguments])
        stamp.write_text(repr(arguments))
    return folder


def needed_by(workload: str, version: str) -> list[Path]:
    """Return the folders that a workload of programs/workloads.py needs on PYTHONPATH."""
    name = re.split("[:+]", workload)[0]
    if name == "pyperformance":
        folder = _installed(name, sys.executable, "--no-deps", PYPERFORMANCE)
        return [folder / "pyperformance/data-files/benchmarks"]
    if name == "black":
        # Its wheels are compiled with mypyc, and would run little bytecode.
        python = python_with_wheel(version)
        return [_installed(f"black-{version}", python, "--no-binary", "black", BLACK)]
    packages = dict(django=DJANGO, numpy=NUMPY, pandas=PANDAS, pytest=PYTEST, sympy=SYMPY)
    if package := packages.get(name):
        return [_installed(f"{name}-{version}", python_with_wheel(version), package)]
    return []


def py_spy() -> Path:
    return _installed("py-spy", sys.executable, PY_SPY) / "bin/py-spy"


def pyinstrument(version: str) -> Path:
    """Return the folder for PYTHONPATH."""
    return _installed(f"pyinstrument-{version}", python_with_wheel(version), PYINSTRUMENT)


def pystack() -> Path:
    return python_with_wheel("3.11", PYSTACK).with_name("pystack")
