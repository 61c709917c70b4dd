"""Instructions and system calls added while Django is imported and set up."""

from support.callgrind import Counts, baselines, search_path, whole_process
from support.files import read_map
from support.install import python_with_wheel
from support.lab import MAP, Lab, map_path
from support.matrix import BUILTIN_SUPPORT

from .packages import needed_by
from .table import heading, increase, judged, row

# The oldest, the last that must work out qualified names, and those that need not.
DEFAULT_VERSIONS = ["3.6", "3.10", "3.11", *BUILTIN_SUPPORT]
MOST_ADDED = 0.05
MOST_SYSTEM_CALLS = 2


def set_up(lab: Lab, version: str, switches: dict, first: str = "pass") -> tuple[Counts, int]:
    """The counts of the whole process, and its id."""
    command = [python_with_wheel(version), "-c", f"import meter; {first}; import django_loop"]
    env = {**search_path(version, *needed_by("django", version)), **switches}
    if not switches:
        lab.run(*command, env=env)  # Writes the bytecode.
    done, counts = whole_process(lab, env, *command)
    return counts, done.pid


def run(lab: Lab, versions: list[str]) -> None:
    heading(
        "Added to Django's import and set-up. In brackets, over a pass-through hook.",
        *["Python", "instructions", "names", "with names on", "system calls a name"],
    )
    for version in versions:
        off, _ = set_up(lab, version, {})
        on, pid = set_up(lab, version, MAP.env)
        hook = None
        if "hook" in baselines(version):
            hook = set_up(lab, version, {}, "meter.set_hook()")[0].instructions
        names, is_peer = len(read_map(map_path(pid))), version in BUILTIN_SUPPORT
        calls = (on.system_calls - off.system_calls) / names
        added = increase(on.instructions, off.instructions, hook)
        row(
            version,
            f"{off.instructions / 1e6:,.0f} M",
            f"{names:,}",
            judged(added, is_peer or on.instructions <= off.instructions * (1 + MOST_ADDED)),
            judged(f"{calls:.1f}", is_peer or round(calls, 1) <= MOST_SYSTEM_CALLS),
        )
