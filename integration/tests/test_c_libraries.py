"""Tests the library's dependencies, and programs whose C library cannot load it."""

import re
import shlex
import shutil

import pytest
from support.command import WITH_HOOK, perftramp
from support.files import names_in_output, qualnames
from support.lab import MAP
from support.machine import PROGRAMS, need, provisioned, run_tool
from support.preload import base_python, library

GREETING = PROGRAMS / "greeting.c"
#: The parts of glibc that every CPython loads.
GLIBC = {"ld-linux-x86-64.so.2", "libc.so.6", "libdl.so.2", "libm.so.6", "libpthread.so.0"}


def test_the_library_needs_only_what_the_interpreter_does():
    needed = re.findall(r"\(NEEDED\).*\[(.*)\]", run_tool(["readelf", "--dynamic", library()]))
    assert "libc.so.6" in needed and set(needed) <= GLIBC
    assert "_Unwind_" not in run_tool(["nm", "--dynamic", library()])


def test_the_preload_library_has_no_dependencies():
    preload = library().with_name("_preload.so")
    assert not re.findall("NEEDED|VERNEED|TLS", run_tool(["readelf", "-dl", preload]))
    symbols = run_tool(["nm", "--dynamic", preload]).splitlines()
    assert {line.split()[-2] for line in symbols} == {"w"}, "all are weak and undefined"


def with_musl(lab, *flags):
    need(shutil.which("musl-gcc"), "musl-tools, which scripts/provision installs")
    run_tool(["musl-gcc", GREETING, "-o", lab.folder / "with-musl", *flags])
    return lab.folder / "with-musl"


def with_old_glibc(lab, *flags):
    root, program = provisioned("glibc-2.12"), lab.folder / "with-old-glibc"
    link = [f"--sysroot={root}", f"-B{root}/usr/lib64", f"-L{root}/usr/lib64"]
    link += [f"-Wl,--dynamic-linker={root}/lib64/ld-linux-x86-64.so.2"]
    link += [f"-Wl,--disable-new-dtags,-rpath,{root}/lib64", "-Wl,--no-as-needed", "-ldl"]
    run_tool(["gcc", GREETING, "-o", program, *link, *flags])
    return program


@pytest.mark.parametrize(
    "subcommand",
    [
        ["run"],
        ["record", "-o", "out.folded", WITH_HOOK],
        pytest.param(["callgrind"], marks=pytest.mark.long),
    ],
    ids=lambda words: words[0],
)
def test_descendants_with_musl_or_an_old_glibc_run_unchanged(lab, subcommand):
    programs = [shlex.quote(str(build(lab))) for build in [with_musl, with_old_glibc]]
    script = "".join(f"{program} 2>&1; echo $?; " for program in programs)
    busy = [base_python("3.9"), "-S", PROGRAMS / "plugin.py"]
    done = lab.run(perftramp(), *subcommand, "--", "sh", "-c", f'{script} "$@"', "sh", *busy)
    assert done.out.startswith("hello\n7\nhello\n7\n"), done.out


def test_a_python_started_by_a_musl_program_gets_function_names(lab):
    launcher = lab.folder / "launcher"
    need(shutil.which("musl-gcc"), "musl-tools, which scripts/provision installs")
    run_tool(["musl-gcc", PROGRAMS / "launcher.c", "-o", launcher])
    done = lab.run(perftramp(), "run", launcher, base_python("3.9"), "-S", PROGRAMS / "plugin.py")
    assert "leaf" in qualnames(names_in_output(lab, MAP, done.pid)) and done.err == ""


@pytest.mark.parametrize(
    "build, cause", [(with_musl, "does not use glibc"), (with_old_glibc, "GLIBC_2.* not found")]
)
def test_an_interpreter_that_cannot_load_the_library_says_why(lab, build, cause):
    # No provisioned interpreter has these C libraries. Exporting this symbol imitates one.
    program = build(lab, "-Wl,--export-dynamic,--defsym=Py_GetVersion=main")
    done = lab.run(perftramp(), "run", program, status=7)
    assert done.out == "hello\n"
    assert re.fullmatch(
        f"perftramp: .*{cause}.*Continuing without Python function names.\n", done.err
    )
