"""What needs a virtual machine: Linux 7.1 and later, where only a tracer may write to another
process's code, and Yama."""

import json
import re
import shutil
from pathlib import Path

import pytest
from support.command import perftramp
from support.machine import PROGRAMS, need, provisioned, run_tool
from support.preload import base_python, library

STANDARD_LIBRARY = Path("/usr/lib/python3.11")


def copy(root, source, target=None):
    target = root / str(target or source).lstrip("/")
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, target)


def copy_with_libraries(root, program, target=None):
    copy(root, program, target)
    for needed in re.findall(r"(/\S+) \(0x", run_tool(["ldd", program])):
        copy(root, needed)


def make_root(lab, init):
    """Start the virtual machine's root file system, with a shell and Debian's interpreter."""
    need(shutil.which("qemu-system-x86_64") and shutil.which("busybox"), "QEMU and busybox")
    root = lab.folder / "root"
    copy_with_libraries(root, base_python("debian"))
    copy(root, shutil.which("busybox"), "bin/busybox")
    copy(root, PROGRAMS / init, "init")
    for folder in ["proc", "sys", "dev", "tmp", "usr/lib/python3.11/lib-dynload"]:
        (root / folder).mkdir(parents=True)
    return root


def boot(lab):
    """Return what the machine prints."""
    pack = "find . | busybox cpio -o -H newc >../initrd"
    lab.run("sh", "-c", pack, cwd=lab.folder / "root")
    machine = ["-accel", "tcg", "-cpu", "max", "-m", "1G", "-nic", "none", "-nodefaults"]
    console = ["-display", "none", "-serial", "stdio", "-no-reboot"]
    options = "console=ttyS0 quiet panic=-1 cryptomgr.notests proc_mem.force_override=ptrace"
    start = ["-kernel", provisioned("kernel"), "-initrd", "initrd", "-append", options]
    return lab.run("qemu-system-x86_64", *machine, *console, *start, timeout=600).out


@pytest.mark.long
def test_attach_and_detach_work_where_only_a_tracer_may_write_to_code(lab):
    root = make_root(lab, "virtual_machine_init.sh")
    copy_with_libraries(root, perftramp(), "bin/perftramp")
    copy(root, library(), "perftramp/_native.so")
    copy(root, PROGRAMS / "calling_forever.py", "programs/calling_forever.py")
    for module in ["os.py", "encodings/__init__.py", "encodings/aliases.py", "encodings/utf_8.py"]:
        copy(root, STANDARD_LIBRARY / module)

    shown = boot(lab)
    for line in [
        "code is protected",
        "names are enabled",
        "py::step:",
        "names are disabled",
        "still running",
    ]:
        assert line in shown, shown


@pytest.mark.long
def test_an_ordinary_user_records_overlapping_blocks_and_forks_under_yama(lab):
    root = make_root(lab, "yama_init.sh")
    copy_with_libraries(root, perftramp(), "packages/bin/perftramp")
    shutil.copytree(library().parent, root / "packages/perftramp")
    copy(root, PROGRAMS / "blocks.py", "programs/blocks.py")
    unneeded = shutil.ignore_patterns("test", "config-*", "*_d.*", "*311d-*", "idlelib", "lib2to3")
    target = root / "usr/lib/python3.11"
    shutil.copytree(STANDARD_LIBRARY, target, ignore=unneeded, dirs_exist_ok=True)
    copy_with_libraries(root, next(STANDARD_LIBRARY.glob("lib-dynload/_ctypes.cpython-311-*")))

    shown = boot(lab)
    result = re.search(r'{"earlier.*}', shown)
    assert result, shown
    found = json.loads(result[0])
    assert "ptrace_scope is 1" in found.pop("stranger")
    assert found == {
        "earlier": ["first"],
        "later": ["second"],
        "outer": ["first", "second"],
        "inner": ["second"],
    }
