"""Running the installed `perftramp` command."""

import os
import subprocess

from .install import need, provisioned, python_with_wheel


def perftramp(version="3.9"):
    """The program that was installed beside that version's interpreter."""
    return python_with_wheel(version).with_name("perftramp")


def path_with_perf(lab, build):
    """The environment in which `perf` is that build."""
    folder = lab.folder / f"{build}-perf"
    folder.mkdir(exist_ok=True)
    (folder / "perf").symlink_to(provisioned(f"perf/{build}"))
    return {"PATH": f"{folder}:{os.environ['PATH']}"}


def with_own_tmp(script):
    """The start of a command that runs shell `script` with an empty /tmp of its own.

    The current folder stays usable, by relative paths. Later words are the script's "$@".
    """
    unshare = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
    need(subprocess.run([*unshare, "true"]).returncode == 0, "mount namespaces")
    return [*unshare, "sh", "-c", f"mount -t tmpfs tmpfs /tmp || exit 99\n{script}", "sh"]
