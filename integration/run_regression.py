"""Run CPython's regression suite with perftramp enabled, and report what fails only then."""

import argparse
import re
import sys
from concurrent.futures import ThreadPoolExecutor

from support import install, machine, regression
from support.lab import SETUPS
from support.matrix import VERSIONS


def main():
    setups = {setup.name: setup for setup in SETUPS}
    parser = argparse.ArgumentParser("scripts/regression", description=__doc__)
    parser.add_argument("--setup", nargs="+", choices=setups, default=["map"])
    parser.add_argument("--python", nargs="+", default=VERSIONS, metavar="VERSION")
    parser.add_argument("--files", nargs="+", metavar="test_NAME", help="default: all")
    parser.add_argument("--jobs", type=int, default=6, help="many of the tests only wait")
    arguments = parser.parse_args()

    install.build()
    label = "-".join(["regression", *arguments.setup, ""])
    pythons = {it: install.python_with_wheel(it, label=label) for it in arguments.python}
    with ThreadPoolExecutor(arguments.jobs) as pool:
        runs = [
            (f"{version} {name}", submit(pool, python, version, setups[name], arguments.files))
            for name in arguments.setup
            for version, python in pythons.items()
        ]
        return 1 if sum(summarise(title, results) for title, results in runs) else 0


def submit(pool, python, version, setup, files):
    plain_python = install.python_without_wheel(version)
    logs = machine.WORK / "regression" / f"{version}-{setup.name}"
    logs.mkdir(parents=True, exist_ok=True)

    def one(file):
        regressed, expected, unrelated, output = regression.compare(
            python, plain_python, version, file, setup.env
        )
        (logs / f"{file}.log").write_text(output)
        for case in sorted(regressed):
            print(f"{version} {setup.name}: REGRESSION {case}; see {logs / file}.log", flush=True)
        ran = sum(map(int, re.findall(r"^Ran (\d+) tests? in", output, re.M)))
        return ran, len(regressed), len(expected), len(unrelated)

    return [pool.submit(one, file) for file in files or regression.all_files(python)]


def summarise(title, results):
    ran, regressed, expected, unrelated = map(sum, zip(*(it.result() for it in results)))
    print(
        f"{title}: {len(results)} files, {ran} cases, {regressed} regressions, "
        f"{expected} listed exceptions, {unrelated} that fail without perftramp too",
        flush=True,
    )
    return regressed


sys.exit(main())
