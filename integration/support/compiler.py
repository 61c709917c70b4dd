"""Compiles the C and C++ test programs for an interpreter."""

from functools import cache

import pytest

from .machine import WORK, file_lock, provisioned, run_tool
from .matrix import PYTHON_2, tagged


def skip_without_libpython(name):
    if name in tagged("python", "no-libpython"):
        pytest.skip(f"no libpython is distributed for {name}")


@cache
def compiled(source, name, *flags, embed=False):
    """Compile `source` with the headers of interpreter `name`, and return the result's path. It is
    a library, or with `embed` a program linked to libpython, in a folder of its own."""
    python = provisioned(f"python/{name}")
    if embed:
        skip_without_libpython(name)

    def variable(key):
        code = "import sys, sysconfig; print(sysconfig.get_config_var(sys.argv[1]))"
        return run_tool([python, "-c", code, key]).strip()

    folder = WORK / "compiled" / name / source.stem
    output = folder / (source.stem + ("" if embed else ".so"))
    command = ["g++" if source.suffix == ".cpp" else "gcc", "-O2", "-g", "-Wall", "-Werror"]
    command += ["-pthread", f"-I{variable('INCLUDEPY')}", source, "-o", output, *flags]
    if embed:
        libraries = variable("LIBDIR")
        version = variable("VERSION" if name in PYTHON_2 else "LDVERSION")
        command += [f"-L{libraries}", f"-Wl,-rpath,{libraries}", f"-lpython{version}"]
    else:
        command += ["-shared", "-fPIC"]
    with file_lock(f"{source.stem}-{name}"):
        if not output.exists() or output.stat().st_mtime < source.stat().st_mtime:
            folder.mkdir(parents=True, exist_ok=True)
            run_tool(command)
    return output
