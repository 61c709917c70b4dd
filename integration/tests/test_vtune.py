"""Functions are reported through Intel's JIT profiling API. These tests use Intel's own loader and
a collector of ours, so they check the protocol and not VTune."""

import os
import shutil

import pytest
from support.files import names_in_output, qualnames, read_map
from support.install import python_with_wheel
from support.lab import FLAT, LINES, MAP, map_path
from support.machine import PROGRAMS, need
from support.matrix import any_python
from support.preload import compile_c_program, library

VARIABLE = "INTEL_JIT_PROFILER64"
CHAIN = PROGRAMS / "chain.py"


def collector(lab, *flags):
    return compile_c_program(lab, PROGRAMS / "vtune_collector.c", "-shared", "-fPIC", *flags)


def run_chain(lab, env):
    return lab.run(python_with_wheel(any_python()), CHAIN, env=env)


@pytest.mark.parametrize("setup", [MAP, LINES, FLAT])
def test_each_function_is_reported_with_its_name_file_and_line(lab, setup):
    done = run_chain(lab, {**setup.env, VARIABLE: collector(lab)})
    first, *events, last = done.out.splitlines()
    assert (first, last, done.err) == ("initialize", "shutdown", "")
    kinds, ids, addresses, sizes, names, files, ends, lines = zip(
        *(it.split("\t") for it in events)
    )
    assert set(kinds) == {"method"} and len(set(ids) - {"0"}) == len(ids) and ends == sizes
    reported = list(zip(map(int, addresses), map(int, sizes), names))
    assert reported == read_map(map_path(done.pid))
    places = {it[1:] for it in zip(names, files, lines) if it[0].startswith("py::Cart.total:")}
    # With line numbers, the line that makes the call has a trampoline of its own.
    assert places == {(str(CHAIN), line) for line in (["7", "8"] if setup == LINES else ["7"])}


def test_the_collector_is_not_loaded_while_names_are_disabled(lab):
    code = "import perftramp; perftramp.status()"
    done = lab.run(python_with_wheel(any_python()), "-c", code, env={VARIABLE: collector(lab)})
    assert done.out + done.err == ""


@pytest.mark.parametrize(
    "flag, cause",
    [
        (None, "No such file"),
        ("-DWITHOUT_NOTIFY", "undefined symbol: NotifyEvent"),
        ("-DIS_ACTIVE=0", "not active"),
    ],
)
def test_a_missing_or_broken_collector_gives_one_line(lab, flag, cause):
    path = collector(lab, flag) if flag else lab.folder / "missing.so"
    done = run_chain(lab, {**MAP.env, VARIABLE: path})
    (warning,) = done.err.splitlines()
    assert cause in warning and f"unset {VARIABLE}" in warning and "method" not in done.out
    assert "Cart.total" in qualnames(names_in_output(lab, MAP, done.pid))


def test_a_setgid_program_ignores_the_variable(lab):
    can_set_group = os.geteuid() == 0 and not os.statvfs(lab.folder).f_flag & os.ST_NOSUID
    need(can_set_group, "root, and a folder that allows setgid programs")
    python = shutil.copy(python_with_wheel("debian").resolve(), lab.folder / "python")
    code = "import perftramp; perftramp.activate(); (lambda: 0)()"
    command = [python, "-c", f"import sys; sys.path.append(sys.argv[1]); {code}"]
    command.append(library("debian").parents[1])
    env = {VARIABLE: collector(lab)}
    assert "<lambda>" in lab.run(*command, env=env).out
    os.chown(python, -1, 65534)
    os.chmod(python, 0o2755)
    done = lab.run(*command, env=env)
    assert done.out + done.err == ""
    assert "<lambda>" in qualnames(names_in_output(lab, MAP, done.pid))
