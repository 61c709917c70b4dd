"""Peak memory added to a program that has many call paths."""

import json

from support.install import PROGRAMS, python_with_wheel
from support.lab import DEEP, MAP, Lab

from .packages import needed_by
from .table import heading, row

DEFAULT_VERSIONS = ["3.9", "3.13"]
MODES = {"mixed": MAP.env, "deep": DEEP.env, "with lines": {**DEEP.env, "PERFTRAMP_LINES": "1"}}
PROGRAM = """
import json, resource, perftramp, workloads
workloads.make("sympy")()
print(json.dumps([resource.getrusage(0).ru_maxrss / 1024, perftramp.status()["nodes"]]))
"""


def run(lab: Lab, versions: list[str]) -> None:
    heading("Peak resident memory of the sympy workload.", "Python", "disabled", *MODES)
    for version in versions:
        path = ":".join(map(str, [PROGRAMS, *needed_by("sympy", version)]))

        def measure(env: dict, version: str = version, path: str = path) -> list:
            env = {"PYTHONPATH": path, "PYTHONHASHSEED": "0", **env}
            return json.loads(lab.run(python_with_wheel(version), "-c", PROGRAM, env=env).out)

        # The first run compiles the package.
        (disabled, _), cells = [measure({}) for _ in range(2)][1], []
        for megabytes, nodes in map(measure, MODES.values()):
            paths = f" ({nodes:,} call paths)" if nodes else ""
            cells.append(f"+{megabytes - disabled:.0f} MB{paths}")
        row(version, f"{disabled:.0f} MB", *cells)
