"""Instructions added to one call of an empty function."""

from support.callgrind import MAX_ADDED, MAX_SHARE, baselines, per_call
from support.lab import Lab
from support.matrix import BUILTIN_SUPPORT, VERSIONS

from .table import heading, mark_if_missed, row

DEFAULT_VERSIONS = VERSIONS + BUILTIN_SUPPORT
MODES = ["mixed", "deep", "lines"]


def run(lab: Lab, versions: list[str]) -> None:
    heading(
        "Instructions added to a call. In brackets: compared with a pass-through hook.",
        *["Python", "a call", "pass-through hook", "mixed", "deep", "with lines", "deactivated"],
    )
    mixed = {}
    for version in versions:
        modes = ["mixed"] if version in BUILTIN_SUPPORT else MODES
        cost = per_call(lab, version, [*baselines(version), *modes, "deactivated"])
        added = {state: round(it - cost["off"]) for state, it in cost.items()}
        cells = {state: f"{it:+}" for state, it in added.items()}
        if version not in BUILTIN_SUPPORT:
            for mode in modes:
                own = added[mode] - added.get("hook", 0)
                text = f"{cells[mode]} ({own:+})" if "hook" in added else cells[mode]
                cells[mode] = mark_if_missed(text, own <= MAX_ADDED[mode])
            cells["deactivated"] = mark_if_missed(cells["deactivated"], added["deactivated"] <= 0)
        row(version, f"{cost['off']:.0f}", *map(cells.get, ["hook", *MODES, "deactivated"]))
        mixed[version] = added["mixed"]
    if {"3.11", "3.12"} <= set(mixed):
        share = mixed["3.11"] / mixed["3.12"]
        print(f"\nOn 3.11, {mark_if_missed(f'{share:.2f}', share <= MAX_SHARE)} of what 3.12 adds.")
