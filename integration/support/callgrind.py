"""Counting instructions, which unlike time is repeatable."""

import re
import shutil

from .install import PROGRAMS, need


def instructions(lab, env, *command):
    need(shutil.which("valgrind"), "valgrind")
    tool = ["valgrind", "--tool=callgrind", f"--callgrind-out-file={lab.folder}/counts"]
    done = lab.run(*tool, *command, env={**env, "PYTHONHASHSEED": "0"}, timeout=600)
    assert done.warnings == []
    return int(re.search(r"Collected : (\d+)", done.err)[1])


def per_call(lab, python, env, callees=1):
    """For one call of an empty function: the difference between 20,000 and 40,000 calls."""
    fewer, more = (
        instructions(lab, env, python, PROGRAMS / "calls.py", it, callees) for it in (2, 4)
    )
    return (more - fewer) / 20000
