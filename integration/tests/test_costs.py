"""Checks perftramp's overhead, in instructions. docs/reference/performance.md has the figures."""

import pytest
from support.callgrind import (
    MAX_ADDED,
    MAX_SHARE,
    baselines,
    builtin_state,
    one_step,
    per_call,
    start_up,
)
from support.install import python_with_empty_pth, python_without_wheel
from support.matrix import by_default


@pytest.mark.parametrize("version", by_default("3.6", "3.11", "3.12", "3.14t"))
def test_a_call_costs_little_when_enabled_and_nothing_afterwards(lab, version, record_property):
    states = [*baselines(version), *MAX_ADDED, *builtin_state(version), "deactivated"]
    cost = per_call(lab, version, states)
    record_property("instructions", cost)
    for mode, most in MAX_ADDED.items():
        # A trampoline alone has five instructions: fewer means that the calls were not named.
        assert 5 <= round(cost[mode] - cost[baselines(version)[-1]]) <= most, mode
    assert round(cost["deactivated"] - cost["off"]) == 0
    assert all(cost["mixed"] < cost[state] for state in builtin_state(version))


def test_a_call_on_3_11_costs_well_under_what_3_12s_own_support_adds(lab):
    ours, theirs = (
        per_call(lab, "3.11", ["off", "mixed"]),
        per_call(lab, "3.12", ["off", "builtin"]),
    )
    assert ours["mixed"] - ours["off"] <= MAX_SHARE * (theirs["builtin"] - theirs["off"])


def start_up_without_collections(lab, python):
    """A few more objects can bring the collector's next run before the exit. That costs as much as
    an import, but any real program has that run anyway."""
    code = "import gc, site; gc.disable(); site.main()"
    return start_up(lab, python, {}, ["-S", "-c", code])


@pytest.mark.parametrize("version", by_default("3.6", "3.11"))
def test_start_up_costs_about_what_one_small_import_does(lab, python, version, record_property):
    bare, empty, installed = (
        start_up_without_collections(lab, it)
        for it in (python_without_wheel(version), python_with_empty_pth(version), python)
    )
    record_property("added", installed / bare - 1)
    assert bare < installed < empty + 0.005 * bare


@pytest.mark.parametrize("version", by_default("3.6", "3.11"))
def test_cancelling_a_task_costs_little_and_is_linear_in_its_depth(lab, version, record_property):
    tasks = 5
    shallow, deep = (
        one_step(lab, version, f"cancellations:{levels}:{tasks}", ["off", "deep"])
        for levels in (25, 200)
    )
    ratios = [
        counts["deep"].instructions / counts["off"].instructions for counts in (shallow, deep)
    ]
    record_property("ratios", ratios)
    assert max(ratios) < 5
    assert deep["deep"].instructions < 8 * shallow["deep"].instructions
    # The allocator may make one or two, but a search of the stack takes a dozen for each task.
    assert shallow["deep"].system_calls - shallow["off"].system_calls < 5
    # These use so much stack for a throw that it moves by 64 KB, and then its limit is read again.
    allowed = 5 * tasks if version in ("3.13t", "3.14", "3.14t") else 5
    assert deep["deep"].system_calls - deep["off"].system_calls < allowed


@pytest.mark.parametrize("version", by_default("3.6", "3.11"))
def test_an_exception_in_a_context_manager_costs_no_system_call(lab, version):
    counts = one_step(lab, version, "throws", ["off", "deep"])
    assert counts["deep"].system_calls == counts["off"].system_calls
