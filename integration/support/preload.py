"""Finds and builds programs that do not have the package installed, and the library for them."""

import os
from functools import cache
from pathlib import Path

from .command import perftramp
from .compiler import compiled, skip_without_libpython
from .machine import need, provisioned, run_tool
from .matrix import any_python


def base_python(version):
    """Return the interpreter itself, outside any virtual environment and so without the package."""
    return provisioned(f"python/{version}")


def library(version=None):
    return _library(version or any_python())


@cache
def _library(version):
    return Path(run_tool([perftramp(version), "run", "--print-library"]).strip())


def libpython(version):
    skip_without_libpython(version)
    code = "import sysconfig; print('{LIBDIR}/{INSTSONAME}'.format(**sysconfig.get_config_vars()))"
    path = run_tool([base_python(version), "-c", code]).strip()
    need(".so" in path and os.path.exists(path), f"a shared build of {version}")
    return path


def linked_host(source, version):
    """Compile `source` into a program that links libpython and our library."""
    path = library(version)
    # `compiled` caches by the source's name, and some sources are also built without the library.
    folder = path.parents[4] / "linked"
    folder.mkdir(exist_ok=True)
    link = folder / f"{source.stem}_linked.c"
    if not link.is_symlink():
        link.symlink_to(source)
    return compiled(link, version, f"-I{path.parent}", "-Wl,--no-as-needed", path, embed=True)


def compile_c_program(lab, source, *flags):
    program = lab.folder / source.stem
    run_tool(["gcc", "-O2", "-Wall", "-Werror", source, "-o", program, *flags])
    return program
