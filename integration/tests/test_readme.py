"""The commands that open the README work as typed, for an ordinary user with a fresh install."""

import os
import re
import shutil
import tempfile
from pathlib import Path

import pytest
from support.install import wheel
from support.machine import PROGRAMS, ROOT, need

NOBODY = 65534
ENTER_ENVIRONMENT = ". .venv/bin/activate"


def opening_commands():
    """The commands of the README's first four console blocks, without their comments."""
    blocks = re.findall(r"```console\n(.*?)```", (ROOT / "README.md").read_text(), re.S)
    return [re.findall(r"^\$ (.*?)(?:  +#.*)?$", block, re.M) for block in blocks[:4]]


@pytest.fixture
def as_ordinary_user(lab):
    """Runs a script in a folder that has the examples, and returns all that it printed."""
    paranoia = int(Path("/proc/sys/kernel/perf_event_paranoid").read_text())
    need(paranoia <= 2, "kernel.perf_event_paranoid at 2 or less")
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        home, become = Path(name), []
        shutil.copytree(ROOT / "examples", home / "examples")
        for file in [wheel(), *(PROGRAMS / f"{it}.py" for it in ["automatic", "checks", "leaf"])]:
            shutil.copy(file, home)
        if os.geteuid() == 0:
            os.chown(home, NOBODY, NOBODY)
            become = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
        env = {"HOME": home, "PATH": "/usr/bin:/bin", "PYTHONPATH": None, "PERFTRAMP_DIR": home}

        def run(*commands):
            # With a pipe for its input or output, perf would use that in place of perf.data.
            script = "\n".join(["exec </dev/null >printed 2>&1", *commands])
            done = lab.run(*become, "bash", "-ec", script, env=env, cwd=home, status=None)
            printed = (home / "printed").read_text()
            lab.pids.update(int(it.name.split("-")[1]) for it in home.glob("perftramp-*-*.so"))
            assert done.status == 0, printed
            return printed

        yield run


def test_the_opening_commands_give_python_names(as_ordinary_user):
    opening, own, plain, second = opening_commands()
    # That user has no Rust. test_install.py builds from a checkout.
    opening[opening.index("pip install .")] = "pip install --no-index *.whl"
    printed = as_ordinary_user("python3 -m venv .venv", ENTER_ENVIRONMENT, *opening, *own)
    for file in "profile.html", "flame.svg":
        assert re.search(rf"wrote {file}.*\n.*your own code.*\n.* price_of \(", printed), printed

    assert "PYTHONPERFSUPPORT=1 perf record python examples/shop.py" in plain
    printed = as_ordinary_user(ENTER_ENVIRONMENT, *plain)
    assert "py::price_of:" in re.search(r"^ +[\d.]+%.*", printed, re.M)[0], printed
    assert "perftramp: " not in printed

    def assert_is_caller(function, *commands):
        printed = as_ordinary_user(ENTER_ENVIRONMENT, *commands)
        share = re.search(rf"^ +([\d.]+)%.*py::{function}:", printed, re.M)
        assert share and float(share[1]) > 30 and "perftramp: " not in printed, printed

    assert_is_caller("serve_customer", *second)

    def advice_for(record):
        return re.search(", run: (.*)", as_ordinary_user(ENTER_ENVIRONMENT, record))[1]

    record = "perf record -F 499 -g --user-callchains python automatic.py busy"
    assert_is_caller("busy", advice_for(f"PYTHONPERFSUPPORT=1 {record}"), second[-1])

    # The advice has to allow for a user who may not sample the kernel.
    advice = advice_for("PYTHON_PERF_JIT_SUPPORT=1 perf record -F 499 python automatic.py busy")
    inject = "perf inject --jit -i perf.data -o named.data && mv named.data perf.data"
    assert_is_caller("busy", advice, inject, second[-1])
