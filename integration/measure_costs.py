"""Print the table of costs in docs/production.md, for the given versions or for all."""

import sys
import tempfile
from pathlib import Path

from support import install
from support.callgrind import instructions, per_call
from support.lab import DEEP, LINES, MAP, Lab


def row(lab, version):
    python, bare = install.python_with_wheel(version), install.python_without_wheel(version)
    off, *on = (per_call(lab, python, env) for env in ({}, MAP.env, DEEP.env, LINES.env))
    cells = [version, f"{off:.0f}", *(f"+{it - off:.0f}" for it in on)]

    program = [python, install.PROGRAMS / "calls.py", 1]
    few, many = (
        instructions(lab, MAP.env, *program, it) - instructions(lab, {}, *program, it)
        for it in (1, 1001)
    )
    cells.append(f"+{(many - few) / 1000:,.0f}")
    start = instructions(lab, {}, bare, "-c", "pass")
    cells += [
        f"{instructions(lab, env, python, '-c', 'pass') / start - 1:+.1%}" for env in ({}, MAP.env)
    ]
    return cells


install.build()
with tempfile.TemporaryDirectory() as folder:
    lab = Lab(Path(folder))
    print("| Python | call | mixed | deep | with lines | new name | start-up, off | on |")
    print("|---" * 8 + "|")
    for version in sys.argv[1:] or install.VERSIONS:
        print("|", " | ".join(row(lab, version)), "|", flush=True)
    lab.close()
