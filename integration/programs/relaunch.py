"""Replaces itself with a new interpreter twice, as launchers do. Each stage starts a child too."""

import os
import subprocess
import sys


def leaf():
    pass


def first():
    leaf()


def second():
    leaf()


def third():
    leaf()


stage = int(sys.argv[1])
work = [first, second, third][stage]
for _ in range(10 + stage):
    work()
subprocess.run(["true"], check=True)
for _ in range(100):
    work()
if stage < 2:
    # The search of PATH makes some calls of `execve` fail first.
    folder, name = os.path.split(sys.executable)
    os.environ["PATH"] = os.pathsep.join(["/no/such/folder", folder, os.environ["PATH"]])
    os.execvp(name, [sys.executable, "-S", __file__, str(stage + 1)])
