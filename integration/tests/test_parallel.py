"""Free-threaded builds and sub-interpreters, where several threads run the hook at once."""

from collections import Counter

import pytest
from support.callgrind import CALLS, MAX_ADDED, one_step
from support.files import names_of_trampolines, qualnames
from support.lab import DEEP, MAP, SETUPS, Setup, cases_of
from support.machine import PROGRAMS
from support.matrix import BUILTIN_SUPPORT, FREE_THREADED, by_default
from support.perf import assert_nearly_all

PARALLEL = PROGRAMS / "parallel.py"


def assert_each_thread_has_its_chain(samples):
    found = set()
    for thread in {it.tid for it in samples}:
        chains = [it.chain[-3:] for it in samples if it.tid == thread]
        name = Counter(it[1] for it in chains if len(it) == 3).most_common(1)[0][0]
        assert_nearly_all(chains, ["<module>", name, "leaf"])
        found.add(name)
    assert found == {"one", "two"}


@pytest.mark.parametrize("setup", [MAP, DEEP])
@pytest.mark.parametrize("version", BUILTIN_SUPPORT)
def test_sub_interpreters_with_their_own_gil_have_names(perf, python, setup):
    assert perf.record(setup, python, PARALLEL, "busy_interpreters").warnings == []
    assert_each_thread_has_its_chain(perf.busy_samples())


@pytest.mark.parametrize("version", BUILTIN_SUPPORT)
def test_activation_reaches_all_interpreters_from_any_of_them(lab, perf, python):
    late = Setup("late", record=DEEP.record)
    done = perf.record(
        late, python, PARALLEL, "interpreter_from_before_activation", env={late.variable: None}
    )
    samples = perf.busy_samples()
    assert_nearly_all([it.chain[-3:] for it in samples], ["<module>", "one", "leaf"])
    lab.pids.add(samples[0].pid)
    names = qualnames(names_of_trampolines(lab, MAP, samples[0].pid))
    assert "in_main" in names and "while_off" not in names and done.warnings == []


def assert_each_is_named_once(lab, setup, done, count):
    names = qualnames(names_of_trampolines(lab, setup, done.pid))
    assert sorted(it for it in names if it.startswith("f_")) == sorted(
        f"f_{it}" for it in range(count)
    )
    assert done.err == ""


@pytest.mark.parametrize("setup", [MAP, DEEP])
@pytest.mark.parametrize("version", by_default("3.12", "3.14", among=BUILTIN_SUPPORT))
def test_interpreters_make_first_calls_at_the_same_time(lab, python, setup):
    # The debug allocator notices a block that one interpreter allocates and another frees.
    env = {**setup.env, "PYTHONMALLOC": "debug"}
    done = lab.run(python, PARALLEL, "first_calls_in_interpreters", env=env)
    assert_each_is_named_once(lab, setup, done, 2000)


@pytest.mark.parametrize("version", BUILTIN_SUPPORT)
def test_a_sub_interpreter_recurses_as_deep_as_without_us(lab, python):
    done = lab.run(python, PARALLEL, "recursion_in_interpreter", env=MAP.env)
    assert "afterwards" in qualnames(names_of_trampolines(lab, MAP, done.pid))


@pytest.mark.parametrize("setup", cases_of(SETUPS))
@pytest.mark.parametrize("version", FREE_THREADED)
def test_threads_make_first_calls_at_the_same_time_and_the_gil_stays_off(lab, python, setup):
    done = lab.run(python, PARALLEL, "first_calls", env=setup.env)
    assert done.result is False
    assert_each_is_named_once(lab, setup, done, 3000)


@pytest.mark.parametrize("version", FREE_THREADED)
def test_a_thread_never_sees_a_half_written_cache_entry(lab, python):
    assert lab.run(python, PARALLEL, "new_code_in_all_threads", env=DEEP.env).err == ""


@pytest.mark.parametrize("seed", by_default(1, among=range(1, 20)))
@pytest.mark.parametrize("version", FREE_THREADED)
def test_the_settings_can_change_while_other_threads_run(lab, python, seed):
    done = lab.run(python, PARALLEL, "switching", seed)
    assert (done.result, done.err) == ([], "")


@pytest.mark.parametrize("version", by_default("3.14t", among=FREE_THREADED))
def test_threads_that_take_turns_at_each_call_stay_on_the_fast_path(lab, version):
    """The fast path takes no lock. The slow path, which does, costs over 500 instructions."""
    # The end of a thread costs 3.13 an amount that varies, so that must be spread over many calls.
    calls = 5 * CALLS
    counts = one_step(lab, version, f"alternating_threads:{calls}", ["hook", "mixed", "deep"])
    for mode in ["mixed", "deep"]:
        added = (counts[mode].instructions - counts["hook"].instructions) / calls
        assert 5 <= added <= MAX_ADDED[mode] * 2, mode
