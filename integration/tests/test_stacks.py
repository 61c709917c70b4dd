"""Stock perf shows the Python chain."""

import pytest
from support.install import INTERPRETERS, PROGRAMS, python_with_wheel
from support.lab import FRAME_POINTERS, NO_IMAGE
from support.perf import Perf, assert_nearly_all

CHAIN = PROGRAMS / "chain.py"
EXPECTED = [
    *(
        f"py::{name}:{CHAIN}"
        for name in ["<module>", "Cart.total", "Cart.prices", "outer", "outer.<locals>.inner"]
    ),
    f"py::leaf:{PROGRAMS / 'leaf.py'}",
]
BUILDS = ["system", "conda", pytest.param("libdw", marks=pytest.mark.long)]


@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize("version", INTERPRETERS)
def test_a_busy_leaf_carries_its_chain(lab, build, python, setup, record_property):
    perf = Perf(lab, build)
    # The default folder, which is also the only one where libdw finds jitted code.
    done = perf.record(setup, python, CHAIN, env={"PERFTRAMP_DIR": None})
    samples = perf.busy()
    lab.pids.update(it.pid for it in samples)
    record_property("share", assert_nearly_all([it.python for it in samples], EXPECTED))
    assert done.warnings == []


@pytest.mark.parametrize("setup", [FRAME_POINTERS, NO_IMAGE])
def test_frame_pointers_give_the_chain(lab, perf, setup, record_property):
    perf.record(setup, python_with_wheel("frame-pointers"), CHAIN)
    record_property("share", assert_nearly_all([it.python for it in perf.busy()], EXPECTED))
    assert any(lab.files.iterdir()) == (setup != NO_IMAGE)
