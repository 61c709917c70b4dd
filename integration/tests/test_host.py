"""Tests the effect on the host program's stack and memory, and unusual names and settings."""

import resource
import signal
import struct

import pytest
from programs.odd_names import ODD
from support.files import names_in_images, names_in_output, names_of_trampolines, qualnames
from support.install import wheel
from support.lab import DEEP, MAP, map_path
from support.machine import PROGRAMS, provisioned, run_tool
from support.matrix import (
    BUILTIN_SUPPORT,
    FREE_THREADED,
    INLINES_CALLS,
    SUPPORTED_RANGE,
    VERSIONS,
)
from support.perf import assert_nearly_all

GROWTH = PROGRAMS / "growth.py"


def depth_reached(lab, python, env, *arguments):
    def limits():
        resource.setrlimit(resource.RLIMIT_STACK, (8 << 20, 8 << 20))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    command = [python, PROGRAMS / "recursion.py", *arguments]
    done = lab.run(*command, env=env, status=None, preexec_fn=limits)
    assert done.status in (0, -signal.SIGSEGV) and done.err == ""
    return struct.unpack("q", (lab.folder / "depth").read_bytes())[0], done


@pytest.mark.parametrize("version", [*VERSIONS, "debian"])
@pytest.mark.parametrize("how", ["call", "subscript"])
@pytest.mark.parametrize("limit, stack", [(10**6, 0), (900, 128 << 10)])
@pytest.mark.slow
def test_recursion_goes_as_deep_as_without_perftramp(
    lab, python, version, setup, how, limit, stack, record_property
):
    without, _ = depth_reached(lab, python, {}, how, limit, stack)
    reached, done = depth_reached(lab, python, setup.env, how, limit, stack)
    record_property("ratio", reached / without)
    # Free-threaded 3.13 does not inline `[]`, so that recursion fills a small stack by itself.
    fills_stack = (version, how) == ("3.13t", "subscript") and stack != 0
    if version in INLINES_CALLS and not fills_stack:
        # From 3.12 on, the interpreter's guard of the C stack ends a long recursion through `[]`.
        assert without == limit or (how == "subscript" and version in BUILTIN_SUPPORT)
        assert reached >= without
        assert "main.<locals>.<lambda>" in qualnames(names_in_output(lab, setup, done.pid))
    else:
        assert 0.98 * without <= reached <= without


def sized(usual):
    """Run a test with `count` at its usual value, and at ten times that in the longer suite."""
    return pytest.mark.parametrize(
        "count", [usual, pytest.param(10 * usual, marks=pytest.mark.long)]
    )


def assert_no_growth(growth):
    assert growth.pop("memory") < 1 << 20
    # The C library keeps a few stacks and arenas for later threads.
    assert growth.pop("mappings") < 20
    assert growth == {"descriptors": 0, "files": 0, "bytes": 0, "names": 0}


@pytest.mark.parametrize("kind, usual", [("one_name", 10000), ("threads", 300), ("cycles", 500)])
@pytest.mark.parametrize("times", [1, pytest.param(10, marks=pytest.mark.long)])
def test_nothing_grows_without_new_names(lab, python, version, setup, kind, usual, times):
    growth = lab.run(python, GROWTH, kind, usual * times, env=setup.env).result
    # Free-threaded 3.13 never frees a function or its code once a second thread has run.
    if (version, kind) == ("3.13t", "threads"):
        growth["memory"] -= lab.run(python, GROWTH, kind, usual * times).result["memory"]
    assert_no_growth(growth)


@sized(40)
@pytest.mark.slow
def test_a_parent_does_not_grow_with_forks_and_a_childs_files_are_small(lab, python, setup, count):
    assert_no_growth(lab.run(python, GROWTH, "forks", count, env=setup.env).result)


@pytest.mark.long
@pytest.mark.parametrize("version", ["3.6", "3.11"])
def test_nothing_grows_over_a_million_evals_of_one_name(lab, python, setup):
    assert_no_growth(lab.run(python, GROWTH, "one_name", 10**6, env=setup.env, timeout=900).result)


def added_memory(lab, version, python, growth, count):
    """Return the bytes that names have added in a run with `count` distinct code objects."""
    if version not in FREE_THREADED:
        return growth["memory"]
    # Such an interpreter itself keeps the file name of each code object.
    without_names = lab.run(python, GROWTH, "distinct", count, timeout=900).result
    return growth["memory"] - without_names["memory"]


@sized(9000)
def test_a_name_costs_under_300_bytes_and_its_text(
    lab, version, python, setup, count, record_property
):
    growth = lab.run(python, GROWTH, "distinct", count, env=setup.env).result
    added = added_memory(lab, version, python, growth, count)
    record_property("bytes", added / count - 50)
    assert growth["names"] == count and growth["descriptors"] == 0
    assert added / count < 300 + 50


@pytest.mark.parametrize(
    "limit, count", [(1000, 3000), pytest.param(None, 10**6, marks=pytest.mark.long)]
)
def test_past_the_name_limit_new_code_shares_one_marker(lab, version, python, setup, limit, count):
    env = {**setup.env, "PERFTRAMP_MAX_NAMES": limit}
    done = lab.run(python, GROWTH, "distinct", count, env=env, timeout=900)
    names = names_of_trampolines(lab, setup, done.pid)
    marker = names.index("py::<too many names>:<perftramp>")
    assert marker == (limit or 100_000)
    # The default limit has a reserve beyond that, for the functions that run repeatedly.
    from_reserve = names[marker + 1 :]
    assert len(from_reserve) <= (0 if limit else 10)
    assert not any(name.startswith("py::<module>:") for name in from_reserve)
    (warning,) = done.err.splitlines()
    added = added_memory(lab, version, python, done.result, count)
    assert "PERFTRAMP_MAX_NAMES" in warning and added < 350 * len(names) + (1 << 20)


ODD_NAMES = [f"py::{shown}:{shown}" for _, shown in ODD]


def test_odd_names_become_one_escaped_entry_each(lab, python, setup):
    done = lab.run(python, PROGRAMS / "odd_names.py", 0, env=setup.env)
    names = names_in_output(lab, setup, done.pid)
    assert [name for name in names if name in ODD_NAMES] == ODD_NAMES and done.err == ""
    assert all(name.startswith("py::") for name in names)
    assert setup.uses_jitdump or len(names_in_images(lab, done.pid)) == len(names)


@pytest.mark.parametrize("version", ["3.11"])
def test_perf_shows_odd_names_as_they_were_written(perf, python, setup):
    perf.record(setup, python, PROGRAMS / "odd_names.py", 0.02)
    assert {it.python[1] for it in perf.busy_samples() if len(it.python) > 2} == set(ODD_NAMES)


@pytest.mark.parametrize("version", ["3.11", "debian"])
@pytest.mark.parametrize(
    "when, method",
    [("before_activation", "Early.__getitem__"), ("later", "make.<locals>.Late.get")],
)
def test_a_hot_getitem_is_named(perf, python, setup, when, method):
    env = {setup.variable: None} if when == "before_activation" else {}
    perf.record(setup, python, PROGRAMS / "subscript.py", when, setup.backend, env=env)
    assert_nearly_all([it.chain[-3:] for it in perf.busy_samples()], ["look_up", method, "leaf"])


@pytest.mark.parametrize(
    "variables, expected",
    [
        ({"MODE": "Deep"}, {"mode": "deep", "lines": False}),
        ({"MODE": " deep ", "LINES": "true"}, {"mode": "deep", "lines": True}),
        ({"MODE": "DEEP", "LINES": " Yes"}, {"lines": True}),
        ({"MODE": "", "LINES": "off", "IMAGE": "No", "MAX_NAMES": " 50_000 "}, {"images": []}),
    ],
)
def test_settings_accept_any_case_spaces_and_synonyms(lab, python, variables, expected):
    env = {**MAP.env, **{f"PERFTRAMP_{name}": value for name, value in variables.items()}}
    done = lab.run(python, PROGRAMS / "status.py", env=env)
    assert done.result.items() >= {"active": True, **expected}.items() and done.err == ""


@pytest.mark.parametrize(
    "name, value, choices",
    [
        ("MODE", "depe", "mixed, deep, flat"),
        ("LINES", "2\n", "1, yes, true, on, 0, no, false, off"),
        ("MAX_NAMES", "-1", "a whole number"),
        ("FLAT_MB", "4096", "from 1 to 1024"),
    ],
)
def test_a_bad_setting_gets_one_warning_with_the_choices(lab, python, setup, name, value, choices):
    done = lab.run(python, PROGRAMS / "status.py", env={**setup.env, f"PERFTRAMP_{name}": value})
    (warning,) = done.err.splitlines()
    assert f"PERFTRAMP_{name}" in warning and choices in warning
    assert choices in done.result["reason"] and list(lab.files.iterdir()) == []


def with_unpacked_wheel(lab, name, code):
    """Run `code` with the wheel unpacked, not installed. The .pth file runs as at start-up."""
    run_tool(["python3", "-m", "zipfile", "-e", wheel(), lab.folder / "site"])
    code = f"import site; site.addsitedir('site'); {code}"
    return lab.run(provisioned(f"python/{name}"), "-c", code, env=DEEP.env)


@pytest.mark.parametrize(
    "version, cause", [("3.5", "Python 3.5"), ("pypy", "pypy"), ("trace-refs", "Py_TRACE_REFS")]
)
def test_an_unsupported_interpreter_gets_one_warning(lab, version, cause):
    done = with_unpacked_wheel(lab, version, "print('finished')")
    (warning,) = done.err.splitlines()
    assert cause in warning and SUPPORTED_RANGE in warning and done.out == "finished\n"
    assert not lab.has_written(map_path(done.pid))


@pytest.mark.parametrize("name", ["debug", "3.6.0"])
def test_debug_builds_and_the_first_3_6_work(lab, name):
    done = with_unpacked_wheel(lab, name, "import chain")
    assert "outer.<locals>.inner" in qualnames(names_in_output(lab, MAP, done.pid))
    assert done.err == ""
