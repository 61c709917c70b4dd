"""libunwind 1.3.2, which Ubuntu 22.04 and Debian 11 have, reads our unwind rules correctly."""

import pytest
from support.lab import DEEP, MAP
from support.machine import PROGRAMS, provisioned, run_tool
from support.perf import Perf, assert_nearly_all

pytestmark = [
    pytest.mark.parametrize("version", ["3.9"]),
    pytest.mark.parametrize("setup", [MAP, DEEP]),
]


def test_perf_gives_whole_stacks(lab, python, setup):
    perf = Perf(lab, "old-libunwind")
    perf.record(setup, python, PROGRAMS / "descent.py", 6)
    expected = ["<module>", "even", "odd", "even", "odd", "even", "leaf"]
    assert_nearly_all([it.chain for it in perf.busy_samples()], expected)


def test_a_backtrace_in_the_process_reaches_the_start(lab, python, setup):
    library = (
        provisioned("perf/old-libunwind").parent / "root/usr/lib/x86_64-linux-gnu/libunwind.so.8"
    )
    done = lab.run(python, PROGRAMS / "unwinding.py", "libunwind_backtrace", library, env=setup.env)
    assert 0 < done.result < 64


def test_images_avoid_the_dwarf_operations_that_libunwind_misreads(lab, python, setup):
    """libunwind 1.3.2 uses an uninitialised operand for them, so stacks break only in some runs."""
    lab.run(python, PROGRAMS / "status.py", env=setup.env)
    rules = run_tool(["readelf", "--debug-dump=frames", *lab.files.glob("*.so")])
    assert "DW_OP_breg" in rules
    assert "DW_OP_constu" not in rules and "DW_OP_consts" not in rules
