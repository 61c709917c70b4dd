"""Strict readers of the perf map, jitdump and images, which share no code with the writers."""

import json
import re
import subprocess
from typing import NamedTuple

from .lab import map_path
from .machine import ROOT, run_tool

#: The interpreter's own trampolines are shorter than this, and ours are not.
SLOT_BYTES = 16
#: An evaluator copy is longer than this, and a trampoline is far shorter.
_MIN_COPY_BYTES = 1000


class MapEntry(NamedTuple):
    start: int
    size: int
    name: str

    @property
    def is_builtin_trampoline(self):
        return self.size < SLOT_BYTES and self.name.startswith("py::")


def read_map(path, with_builtin=False):
    """Return an entry for each line. Fail if a line is incomplete or malformed.

    From 3.12 on, the variable has the interpreter name the functions that run before we take over.
    Those lines are left out, unless `with_builtin` is true.
    """
    text = path.read_bytes().decode()
    assert text == "" or text.endswith("\n"), "the last line is cut off"
    lines = [line for line in text.split("\n") if line]
    found = [re.fullmatch(r"([0-9a-f]+) ([0-9a-f]+) (.+)", line) for line in lines]
    assert all(found), lines[found.index(None)]
    entries = [MapEntry(int(match[1], 16), int(match[2], 16), match[3]) for match in found]
    return [entry for entry in entries if with_builtin or not entry.is_builtin_trampoline]


def all_qualnames_in_map(pid):
    return qualnames(entry.name for entry in read_map(map_path(pid), with_builtin=True))


def read_jitdump(path):
    return json.loads(run_tool([ROOT / "target/debug/read-jitdump", path]))


def read_image(path):
    """Return the symbol names in an image. Fail if readelf prints any warning."""
    command = ["readelf", "--all", "--wide", "--debug-dump=frames", path]
    done = subprocess.run(command, capture_output=True, check=True, env={"PATH": "/usr/bin:/bin"})
    assert done.stderr == b""
    return re.findall(r" FUNC +LOCAL +DEFAULT +1 (.*)", done.stdout.decode(errors="replace"))


def output_path(lab, setup, pid):
    """Return the path of the perf map or the jitdump of process `pid`."""
    return lab.files / f"jit-{pid}.dump" if setup.uses_jitdump else map_path(pid)


def names_in_output(lab, setup, pid):
    path = output_path(lab, setup, pid)
    if setup.uses_jitdump:
        return [function["name"] for function in read_jitdump(path)["functions"]]
    return [entry.name for entry in read_map(path)]


def evaluator_copies(pid):
    """Return the perf map's entries for evaluator copies."""
    return [entry for entry in read_map(map_path(pid)) if entry.size > _MIN_COPY_BYTES]


def names_of_trampolines(lab, setup, pid):
    if setup.uses_jitdump:
        return names_in_output(lab, setup, pid)
    copies = set(evaluator_copies(pid))
    return [entry.name for entry in read_map(map_path(pid)) if entry not in copies]


def names_in_images(lab, pid):
    return [name for path in lab.files.glob(f"perftramp-{pid}-*.so") for name in read_image(path)]


def qualnames(names):
    """Return the QUALNAME of each symbol that has the form `py::QUALNAME:FILENAME`."""
    return [name[len("py::") :].split(":")[0] for name in names if name.startswith("py::")]
