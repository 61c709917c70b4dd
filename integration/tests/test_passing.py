"""A function that has run with names can be passed to another interpreter, as it can without."""

import pytest
from support.lab import DEEP, MAP
from support.machine import PROGRAMS
from support.matrix import BUILTIN_SUPPORT
from support.perf import assert_nearly_all

PASSING = PROGRAMS / "passing.py"
FROM_3_13 = [name for name in BUILTIN_SUPPORT if not name.startswith("3.12")]
FROM_3_14 = [name for name in FROM_3_13 if not name.startswith("3.13")]


@pytest.mark.parametrize("version", FROM_3_13)
def test_the_low_level_functions_take_it(lab, python):
    without = lab.run(python, PASSING, "low_level").result
    assert without["exec"] is None
    assert lab.run(python, PASSING, "low_level", env=MAP.env).result == without
    assert lab.run(python, PASSING, "imported_before_activation").result == without


@pytest.mark.parametrize("version", FROM_3_14)
def test_calls_queues_pools_and_results_take_it(lab, python, setup):
    without = lab.run(python, PASSING, "high_level").result
    assert (without["call"], without["pool"], without["result"]) == (1, 6, 7)
    assert without["start-up"] == "__main__"
    done = lab.run(python, PASSING, "high_level", env=setup.env)
    assert done.result == without and done.err == ""


@pytest.mark.parametrize("version", FROM_3_14)
def test_it_can_be_passed_while_other_threads_call_and_pass_it(lab, python):
    env = {**DEEP.env, "PYTHONMALLOC": "debug"}
    assert lab.run(python, PASSING, "while_other_threads_call_it", env=env).result == 6000


@pytest.mark.parametrize("version", ["3.14"])
@pytest.mark.parametrize("setup", [MAP, DEEP])
def test_it_has_its_name_in_both_interpreters(perf, python, setup):
    perf.record(setup, python, PASSING, "work_on_both_sides")
    found = [sample.chain[-2:] for sample in perf.busy_samples()]
    assert_nearly_all(found, ["work_on_both_sides.<locals>.work", "leaf"], at_least=300)
