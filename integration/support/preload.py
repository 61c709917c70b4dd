"""Interpreters and hosts that have nothing installed, and the library that reaches them."""

import os
from functools import cache
from pathlib import Path

from .command import perftramp
from .install import check, compiled, need, provisioned


def bare(version):
    """An interpreter outside any virtual environment."""
    return provisioned(f"python/{version}")


@cache
def library(version="3.9"):
    return Path(check([perftramp(version), "run", "--print-library"]).strip())


def libpython(version):
    code = "import sysconfig; print('{LIBDIR}/{INSTSONAME}'.format(**sysconfig.get_config_vars()))"
    path = check([bare(version), "-c", code]).strip()
    need(".so" in path and os.path.exists(path), f"a shared build of {version}")
    return path


def linked(source, version):
    """`source`, compiled into a program that links libpython and our library."""
    path = library(version)
    # `compiled` knows programs by their source's name, and some are also built without the library.
    folder = path.parents[4] / "linked"
    folder.mkdir(exist_ok=True)
    link = folder / f"{source.stem}_linked.c"
    if not link.is_symlink():
        link.symlink_to(source)
    return compiled(link, version, f"-I{path.parent}", "-Wl,--no-as-needed", path, embed=True)


def plain_c(lab, source, *flags):
    program = lab.folder / source.stem
    check(["gcc", "-O2", "-Wall", "-Werror", source, "-o", program, *flags])
    return program
