"""With only the variable and plain `--call-graph dwarf`, stacks reach the script's own frame.

A share here is of all the samples that were taken while the script ran.
"""

import pytest
from support.compiler import compiled
from support.install import python_with_wheel
from support.lab import MAP
from support.machine import PROGRAMS, ROOT
from support.matrix import INTERPRETERS, PERF_BUILDS, PYTHON_2, by_default
from support.perf import Perf, assert_nearly_all
from support.reach import record_script, share_that_reaches_root

#: In these builds the evaluator is unwound by its frame pointer. Once a callee's epilogue has
#: restored that register, perf still looks for it below its copy of the stack, and gives up. That
#: is 2% of a leaf's samples, with or without names.
LOSE_EPILOGUES = ["2.7-narrow", "3.14.0", "3.14.0t"]


@pytest.mark.parametrize(
    "version, way, build",
    [
        ("3.14", "launched", "system"),
        ("3.9", "later", "conda"),
        ("3.11", "attached", "system"),
        ("3.9", "later", "libdw"),
        *(pytest.param(it, "later", "system", marks=pytest.mark.long) for it in INTERPRETERS),
    ],
)
def test_djangos_stacks_reach_the_script(lab, version, way, build, record_property):
    python = python_with_wheel(version, "django")
    samples = record_script(Perf(lab, build), python, "django", 1, way)
    share = share_that_reaches_root(samples)
    record_property("share", share)
    assert len(samples) > 500 and max(len(it.python) for it in samples) > 48
    assert share >= 0.98


@pytest.mark.parametrize("build", by_default("system", among=PERF_BUILDS))
@pytest.mark.parametrize("version", by_default("2.7", "3.13", among=[*PYTHON_2, *INTERPRETERS]))
def test_a_realistic_leafs_stacks_reach_the_script(lab, version, python, build, record_property):
    samples = record_script(Perf(lab, build), python, "arithmetic", 1, "launched")
    share = share_that_reaches_root(samples)
    record_property("share", share)
    assert len(samples) > 500 and share >= (0.96 if version in LOSE_EPILOGUES else 0.98)
    # What is lost, perf has given up on before it came to a trampoline.
    assert share_that_reaches_root([it for it in samples if it.python]) >= 0.998


@pytest.mark.parametrize("build", PERF_BUILDS)
@pytest.mark.parametrize("version", by_default("3.6", "3.14"))
def test_every_caller_is_there_however_the_stack_and_the_tree_alternate(lab, python, build):
    perf = Perf(lab, build)
    for depth in range(30, 36):
        stack = perf.record(MAP, python, PROGRAMS / "descent.py", depth).result
        found = [[name.rpartition(".")[2] for name in it.chain] for it in perf.busy_samples()]
        assert_nearly_all(found, [*(name for name, _, _ in stack), "leaf"])


@pytest.mark.parametrize("version", by_default("3.9", "3.14"))
def test_cpp_between_python_functions_also_shows_far_from_the_root(perf, python, version):
    module = compiled(ROOT / "examples/callback/integrator.cpp", version)
    path = f"{PROGRAMS}:{module.parent}"
    perf.record(MAP, python, PROGRAMS / "deep_callbacks.py", env={"PYTHONPATH": path})
    samples = [it for it in perf.samples() if it.chain[-1:] == ["callback"]]
    assert_nearly_all([it.chain[0] for it in samples], "<module>")
    # The callback is run at many depths. At some of them it is the call that uses the tree.
    with_cpp = [it for it in samples if any("Simpson::integrate" in name for name in it.frames)]
    assert len(with_cpp) > 0.4 * len(samples)
