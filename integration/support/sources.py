"""Runs `perftramp record` with one of its two sources of Python frames."""

import os

from .command import perftramp
from .formats import read_folded
from .machine import need

SOURCES = ["ebpf", "preempting"]
_LOGGED = {"ebpf": "come from an eBPF program", "preempting": "come from preempting readers"}


def wrapper_for(source):
    """Return the start of a command line. Without capabilities, root is like any other user."""
    if source == "ebpf":
        need(os.geteuid() == 0, "root, for eBPF")
    without_privileges = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"]
    return without_privileges if source == "preempting" and os.geteuid() == 0 else []


def command_for(source):
    return [*wrapper_for(source), perftramp(), "-v"]


def record(lab, source, command, *flags, around=(), **options):
    """Return the finished process and the folded stacks. The command `around` runs all that."""
    output = lab.folder / "out.folded"
    words = [*around, *command_for(source), "record", "-o", output, *flags, "--", *command]
    done = lab.run(*words, **options)
    assert _LOGGED[source] in done.err
    return done, read_folded(output)
