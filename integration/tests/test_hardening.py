"""Our files have what a distribution's hardening check looks for, and claim only what is true."""

import re

import pytest
from support.command import perftramp
from support.install import python_with_wheel
from support.lab import MAP
from support.machine import PROGRAMS, provisioned, run_tool
from support.matrix import VERSIONS


def installed(name):
    if name == "perftramp":
        return perftramp()
    (path,) = python_with_wheel("3.9").parents[1].glob(f"lib/*/site-packages/perftramp/{name}")
    return path


def claimed_features(path):
    claim = re.search(r"x86 feature: (.*)", run_tool(["readelf", "--notes", "--wide", path]))
    return claim and re.findall(r"IBT|SHSTK", claim[1])


def segments(path):
    """Return the type and the flags of each ELF segment."""
    text = run_tool(["readelf", "--segments", "--wide", path])
    return re.findall(r"^ +(\w+) +(?:0x\w+ +){5}([RWE ]{3}) ", text, re.M)


@pytest.mark.parametrize(
    "name, features",
    # Stable Rust puts no landing pads in its functions.
    [("_native.so", ["SHSTK"]), ("perftramp", ["SHSTK"]), ("_preload.so", ["IBT", "SHSTK"])],
)
def test_each_file_is_hardened(name, features):
    path = installed(name)
    assert claimed_features(path) == features
    assert {("GNU_RELRO", "R  "), ("GNU_STACK", "RW "), ("GNU_PROPERTY", "R  ")} <= {
        *segments(path)
    }
    assert ("LOAD", "RWE") not in segments(path)
    dynamic = run_tool(["readelf", "--dynamic", "--file-header", path])
    assert "BIND_NOW" in dynamic and "TEXTREL" not in dynamic and re.search("Type: +DYN", dynamic)


@pytest.mark.parametrize("name", ["perftramp", "_native.so"])
def test_a_release_can_be_linked_against_the_oldest_glibc(name):
    def symbols(path, kinds, *options):
        listing = run_tool(["nm", *options, path])
        return set(re.findall(rf" [{kinds}] (\w+)", listing))

    folder = provisioned("manylinux")
    available = symbols(folder / "../usr/lib64/libc_nonshared.a", "TW")
    for library in (
        "libc.so.6",
        "libm.so.6",
        "libdl.so.2",
        "libpthread.so.0",
        "ld-linux-x86-64.so.2",
    ):
        available |= symbols(folder / library, "BDRTVWi", "--dynamic")

    missing = symbols(installed(name), "U", "--dynamic") - available
    assert {symbol for symbol in missing if not symbol.startswith("_Unwind_")} == set()


def test_the_placeholder_library_keeps_shadow_stacks_on(lab):
    lab.run(python_with_wheel("3.9"), PROGRAMS / "placeholder.py", env=MAP.env)
    path = lab.folder / "placeholder.so"
    assert claimed_features(path) == ["SHSTK"]
    assert {("GNU_STACK", "RW "), ("GNU_PROPERTY", "R  "), ("NOTE", "R  ")} <= {*segments(path)}


def test_our_assembly_has_landing_pads_and_needs_none_in_trampolines():
    text = run_tool(["objdump", "-d", "--demangle", "--no-show-raw-insn", installed("_native.so")])
    functions = re.findall(r"^\w+ <perftramp::arch::(.*)>:\n((?:.+\n)+)", text, re.M)
    hooks = [code for name, code in functions if re.search(r"::hook::hook\b", name)]
    wrappers = [code for name, code in functions if "::wrapped_evaluator" in name]
    # Python 2.7 has one too.
    assert len(hooks) == len(VERSIONS) + 1 and wrappers
    assert all(code.split()[1] == "endbr64" for code in hooks + wrappers)
    for code in hooks:
        assert re.findall(r"(notrack )?jmp +\*", code) == ["notrack "] * 3
