"""The workloads' packages and the peers, each in a folder of its own, installed at first use."""

import shutil
import sys
from pathlib import Path

from support.install import WORK, check, python_with_wheel

# 4.2 wherever it runs, so that versions compare. 3.6 and 3.7 get 3.2.
DJANGO = "django<5"
NUMPY = "numpy<2.2"
PYPERFORMANCE = "pyperformance==1.14.0"
PY_SPY = "py-spy==0.4.4"


def _installed(name: str, python: object, *arguments: str) -> Path:
    folder = WORK / "packages" / name
    stamp = folder / "made"
    if not stamp.exists() or stamp.read_text() != repr(arguments):
        shutil.rmtree(folder, ignore_errors=True)
        check([python, "-m", "pip", "install", "--no-compile", "--target", folder, *arguments])
        stamp.write_text(repr(arguments))
    return folder


def needed_by(workload: str, version: str) -> list[Path]:
    """What must be on the path for a workload of programs/workloads.py."""
    name = workload.partition(":")[0]
    if name == "pyperformance":
        folder = _installed(name, sys.executable, "--no-deps", PYPERFORMANCE)
        return [folder / "pyperformance/data-files/benchmarks"]
    if package := {"django": DJANGO, "numpy": NUMPY}.get(name):
        return [_installed(f"{name}-{version}", python_with_wheel(version), package)]
    return []


def py_spy() -> Path:
    return _installed("py-spy", sys.executable, PY_SPY) / "bin/py-spy"
