"""Attaching under Linux 7.1 and later, where only a tracer may write to another process's code."""

import re
import shutil
from pathlib import Path

import pytest
from support.command import perftramp
from support.install import PROGRAMS, need, provisioned, run_tool
from support.preload import base_python, library


def make_root(root):
    """Build the virtual machine's root file system, with a shell, Debian's Python and perftramp."""

    def copy(source, target=None):
        target = root / str(target or source).lstrip("/")
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, target)

    for program, target in [(base_python("debian"), None), (perftramp(), "bin/perftramp")]:
        copy(program, target)
        for needed in re.findall(r"(/\S+) \(0x", run_tool(["ldd", program])):
            copy(needed)
    copy(library(), "perftramp/_native.so")
    copy(shutil.which("busybox"), "bin/busybox")
    copy(PROGRAMS / "virtual_machine_init.sh", "init")
    copy(PROGRAMS / "calling_forever.py", "programs/calling_forever.py")
    for module in ["os.py", "encodings/__init__.py", "encodings/aliases.py", "encodings/utf_8.py"]:
        copy(Path("/usr/lib/python3.11", module))
    for folder in ["proc", "dev", "tmp", "usr/lib/python3.11/lib-dynload"]:
        (root / folder).mkdir()


@pytest.mark.long
def test_attach_and_detach_work_where_only_a_tracer_may_write_to_code(lab):
    need(shutil.which("qemu-system-x86_64") and shutil.which("busybox"), "QEMU and busybox")
    make_root(lab.folder / "root")
    pack = "find . | busybox cpio -o -H newc >../initrd"
    lab.run("sh", "-c", pack, cwd=lab.folder / "root")
    machine = ["-accel", "tcg", "-cpu", "max", "-m", "1G", "-nic", "none", "-nodefaults"]
    console = ["-display", "none", "-serial", "stdio", "-no-reboot"]
    options = "console=ttyS0 quiet panic=-1 cryptomgr.notests proc_mem.force_override=ptrace"
    boot = ["-kernel", provisioned("kernel"), "-initrd", "initrd", "-append", options]
    shown = lab.run("qemu-system-x86_64", *machine, *console, *boot, timeout=600).out
    for line in [
        "code is protected",
        "names are enabled",
        "py::step:",
        "names are disabled",
        "still running",
    ]:
        assert line in shown, shown
