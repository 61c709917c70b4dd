"""Runs CPython's own regression suite with and without perftramp.

Each test file runs with perftramp enabled. If that fails, it runs in an environment without the
wheel and then with perftramp again, for up to four rounds, because some of these tests are flaky. A
case that fails every time with perftramp, and never without it, is a regression. Each run has its
own /tmp, and no network except loopback.
"""

import os
import re
import resource
import signal
import subprocess
import tempfile
from contextlib import suppress
from functools import cache

from .lab import inherited_environment
from .machine import ROOT, provisioned, run_tool
from .matrix import BUILTIN_SUPPORT, INLINES_CALLS, INTERPRETERS

TIMEOUT = 900
ROUNDS = 4

#: Cases that may fail because they assume no hook or no extra file: (pattern, versions, reason).
EXPECTED = [
    (
        r"test_dis\.Dis(WithFile)?Tests\.test_loop_quicken$",
        INLINES_CALLS,
        "expects a call to be specialised, which 3.11 does only while no hook is set",
    ),
    (
        r"test_sys_settrace\.\w+\.test_20_async_for_loop$",
        BUILTIN_SUPPORT,
        "expects the events of an inlined `await`, which no hook allows; `-X perf` fails it too",
    ),
    (
        r"test_opcache\.\w+\.test_(assign_init_code|binary_subscr(_getitem)?|for_iter(_gen)?"
        r"|load_attr_(getattribute_overridden|property)|send_(with|yield_from)"
        r"|specialize_call_function_ex_py)$"
        r"|test_type_cache\.\w+\.test_property_load_attr_specialization_user_type$"
        r"|test_monitoring\.\w+\.test_(implicit_stop_iteration|no_unwind_for_shim_frame)$",
        BUILTIN_SUPPORT,
        "expects a call to be inlined, which would take it past the hook",
    ),
    (
        r"test_monitoring\.(MonitoringEventsTest\.test_(caught|just_call|just_pass|nested_call)"
        r"|SimulateProfileTest\.test_(balanced|frame_stack)"
        r"|TestLoadSuperAttr\.test_(attr|method_call|method_call_error|vs_other_type_call)"
        r"|TestManyEvents\.test_(c_call|simple|try_except))$",
        BUILTIN_SUPPORT,
        "expects no C_RETURN event after a call of a Python function; `-X perf` fails it too",
    ),
    (
        r"test_code\.CodeTest\.test_stateless$"
        r"|test_crossinterp\.(ShareableFuncTests\.test_stateless"
        r"|ShareableFallbackTests\.test_not_shareable)$",
        BUILTIN_SUPPORT,
        "has a test module call an internal function that refuses code with a co_extra",
    ),
    (
        r"test_external_inspection\.TestFrameCaching\.test_cache_exhaustion$",
        BUILTIN_SUPPORT,
        "expects 1,100 inlined frames to be read from outside; `-X perf` fails it too",
    ),
    (
        r"test_perf_profiler\.\w+\.test_python_calls_do_not_appear_in_the_stack_if_perf_deactivated$",
        BUILTIN_SUPPORT,
        "expects no names in a child that inherits the variable",
    ),
    (
        r"test_list\.ListTest\.test_list_overwrite_local$",
        BUILTIN_SUPPORT,
        "expects the caller to keep no reference to an argument; `-X perf` fails it too",
    ),
    (
        r"test_perf_profiler\.TestPerfTrampoline\.test_trampoline_works_with_forks$",
        BUILTIN_SUPPORT,
        "expects a child's map to lack the names of the frames that it has inherited",
    ),
    (
        r"test_sys\.TestSysJIT\.test_jit_is_(active|enabled)$"
        r"|test_perf_profiler\.\w+\.test_sys_api_perf_jit_backend_in_subinterpreter$"
        r"|test_c_stack_unwind\.\w+\.test_(gnu_backtrace_\w*jit_frames\w*"
        r"|manual_unwind_finds_expected_frames)$",
        BUILTIN_SUPPORT,
        "starts a child with the variable, for which the interpreter itself disables its JIT",
    ),
    (
        r"test_subprocess\.POSIXProcessTestCase\."
        r"(test_pass_fds_redirected|test_close_fds_when_max_fd_is_lowered)$",
        INTERPRETERS,
        "lists the descriptors of a child interpreter, which holds its own map or jitdump open",
    ),
]
#: Cases that are not run. With any hook, a call of a Python function also gives a C_RETURN event.
#: This case then fails and leaves its tool registered, so that all later ones of its file fail too.
LEFT_OUT = {"test_monitoring": "test_c_return_count"}


@cache
def _is_python_2(python):
    return run_tool([python, "-c", "import sys; print(sys.version_info[0])"]) == "2\n"


@cache
def _variables_for_tests(python):
    """Return the variables that give `python` a test package, if it has none of its own."""
    if _is_python_2(python):
        return {}
    code = "import sys, importlib.util as it; print('%d.%d' % sys.version_info[:2], end=' ')"
    code += "; print(it.find_spec('test.test_gc') is not None)"
    version, has_tests = run_tool([python, "-c", code]).split()
    return {} if has_tests == "True" else {"PYTHONPATH": str(provisioned(f"tests/{version}"))}


def all_files(python):
    env = {**os.environ, **_variables_for_tests(python)}
    return run_tool([python, "-m", "test", "--list-tests"], env=env).split()


def _as_from_a_terminal():
    """Give the process its own group, the default SIGINT action and the usual open file limit."""
    os.setpgrp()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(1024, hard), hard))


def run(python, file, variables):
    """Run the test `file`. Return the cases that fail, and the output."""
    env = {**inherited_environment(), **_variables_for_tests(python), **variables}
    command = [ROOT / "integration/programs/isolated.sh", python, "-m", "test", "-v"]
    command += [] if _is_python_2(python) else [f"--timeout={TIMEOUT}"]
    command += ["--fail-env-changed", file]
    command += ["--ignore", LEFT_OUT[file]] if file in LEFT_OUT else []
    # Output goes to a file, because a test may leave a child behind that would keep a pipe open.
    with tempfile.TemporaryFile() as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        process = subprocess.Popen(command, env=env, preexec_fn=_as_from_a_terminal, **streams)
        with suppress(subprocess.TimeoutExpired):
            process.wait(TIMEOUT + 60)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        status = process.wait()
        output.seek(0)
        text = output.read().decode(errors="replace")
    if status == 0:
        return set(), text
    cases = re.findall(r"^(?:FAIL|ERROR): (\S+) \(([^)]*)\)", text, re.M)
    failed = {where if where.endswith(f".{case}") else f"{where}.{case}" for case, where in cases}
    # Status 2 is an ordinary failure. A crash must count even if cases also fail without perftramp.
    if status != 2 or not failed:
        failed.add(f"{file} (status {status})")
    return failed, text


def is_expected(case, version):
    return any(re.search(pattern, case) and version in only for pattern, only, _ in EXPECTED)


def compare(python, plain_python, version, file, variables):
    """Return the regressions in `file`, the cases that fail for a reason in EXPECTED, those that
    also fail without perftramp, and the output with perftramp."""
    suspects, output = run(python, file, variables)
    expected, unrelated = set(), set()
    for _ in range(ROUNDS):
        if suspects:
            unrelated |= run(plain_python, file, {})[0] & suspects
            expected |= {case for case in suspects - unrelated if is_expected(case, version)}
            suspects -= unrelated | expected
        if suspects:
            failed, output = run(python, file, variables)
            suspects &= failed
    return suspects, expected, unrelated, output
