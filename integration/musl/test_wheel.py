"""The musllinux wheel, on an interpreter that uses musl. PERFTRAMP_TEST_WHEEL must name it."""

import sys
from pathlib import Path

import pytest
from support.files import names_in_output, qualnames
from support.formats import read_folded, weight_under
from support.install import wheel
from support.lab import FRAME_POINTERS, MIXED, PLAIN, Setup
from support.machine import PROGRAMS, provisioned, run_tool
from support.perf import assert_nearly_all

CHAIN = PROGRAMS / "chain.py"
CALLERS = ["<module>", "Cart.total", "Cart.prices", "outer", "outer.<locals>.inner", "leaf"]
#: The interpreter is not optimised: it has frame pointers, and 10 KB in each evaluator frame.
SETUPS = [
    FRAME_POINTERS,
    Setup("dwarf", record=("--call-graph", "dwarf,32768")),
    Setup("jitdump", "perf_jit", record=("-k", "1", "-g")),
]
#: The modules that the interpreter is built without, with their sources.
MODULES = {
    "_ctypes": [f"_ctypes/{it}.c" for it in "_ctypes callbacks callproc cfield stgdict".split()],
    "_socket": ["socketmodule.c"],
    "_struct": ["_struct.c"],
}
BLOCK = """import os, perftramp
def work():
    sum(range(10**7))
with perftramp.profile("outer.folded"), perftramp.profile("out.folded"):
    work()
    try:
        os.wait()
    except ChildProcessError:
        print("no child")
"""


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """A folder for PYTHONUSERBASE, with the wheel and the missing modules."""
    prefix = tmp_path_factory.mktemp("prefix")
    packages = prefix / "lib/python3.11/site-packages"
    run_tool([sys.executable, "-m", "pip", "install", "--no-index", "--target", packages, wheel()])
    (packages / "bin").rename(prefix / "bin")

    source = provisioned("python/musl").parent
    compiler = ["musl-gcc", "-shared", "-fPIC", "-w", "-DHAVE_FFI_CLOSURE_ALLOC"]
    compiler += ["-DHAVE_FFI_PREP_CLOSURE_LOC", "-idirafter", "/usr/include/x86_64-linux-gnu"]
    compiler += [f"-I{source / it}" for it in [".", "Include", "Include/internal"]]
    for name, files in MODULES.items():
        inputs = [source / "Modules" / file for file in files]
        libffi = Path("/usr/lib/x86_64-linux-gnu/libffi_pic.a")
        run_tool([*compiler, *inputs, libffi, "-o", packages / f"{name}.so"])
    return prefix


@pytest.fixture
def python(lab, prefix):
    lab.variables["PYTHONUSERBASE"] = prefix
    return provisioned("python/musl")


@pytest.mark.parametrize("setup", SETUPS)
def test_perf_shows_every_caller(perf, python, setup):
    assert perf.record(setup, python, CHAIN).warnings == []
    assert_nearly_all([sample.chain for sample in perf.busy_samples()], CALLERS)


def test_plain_perf_names_the_running_function(perf, python):
    assert perf.record(PLAIN, python, CHAIN).warnings == []
    assert perf.read("script", "-F", "ip,sym").count("py::leaf:") > 20


def test_the_library_can_be_preloaded_but_does_not_disturb_glibc(lab, prefix):
    run = [prefix / "bin/perftramp", "run"]
    done = lab.run(*run, provisioned("python/musl"), CHAIN, env=MIXED.settings)
    assert done.err == "" and "Cart.total" in qualnames(names_in_output(lab, MIXED, done.pid))
    done = lab.run(*run, provisioned("python/debian"), "-c", "pass")
    assert "this program does not use musl" in done.err


def test_the_command_records_a_script(lab, python):
    lab.run(python, "-m", "perftramp", "record", "-o", "out.folded", "-o", "out.html", CHAIN)
    stacks = read_folded(lab.folder / "out.folded")
    assert weight_under(stacks, "leaf") > 0.5 * stacks.total()


def test_a_block_is_recorded(lab, python):
    assert lab.run(python, "-c", BLOCK).out == "no child\n"
    stacks = read_folded(lab.folder / "out.folded")
    assert weight_under(stacks, "work") > 0.9 * stacks.total()
