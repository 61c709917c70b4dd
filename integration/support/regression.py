"""CPython's own regression suite, with names on and without perftramp.

Each test file runs with names on. Where that fails, it runs in an environment that lacks the wheel
and then with names on again, for up to four rounds, since some of these tests fail now and then by
themselves. A case that failed each time with names on, and never without, is a regression. Each run
has its own /tmp, and a network of loopback alone.
"""

import os
import re
import resource
import signal
import subprocess
import tempfile
from contextlib import suppress

from .install import ROOT, check
from .matrix import INLINES_CALLS, INTERPRETERS

TIMEOUT = 900
ROUNDS = 4

#: Cases that test for the absence of a hook or of our files: pattern, interpreters, reason.
EXPECTED = [
    (
        r"test_dis\.Dis(WithFile)?Tests\.test_loop_quicken$",
        INLINES_CALLS,
        "expects a call to be specialised, which 3.11 does only while no hook is set",
    ),
    (
        r"test_subprocess\.POSIXProcessTestCase\."
        r"(test_pass_fds_redirected|test_close_fds_when_max_fd_is_lowered)$",
        INTERPRETERS,
        "lists the descriptors of a child interpreter, which holds its own map or jitdump open",
    ),
]


def all_files(python):
    return check([python, "-m", "test", "--list-tests"]).split()


def _as_from_a_terminal():
    """Its own process group, Ctrl-C not ignored, and the usual soft limit on open files."""
    os.setpgrp()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(1024, hard), hard))


def run(python, file, switches):
    """The cases of `file` that fail, and its output."""
    ours = ("PYTHON", "PERFTRAMP_")
    env = {key: value for key, value in os.environ.items() if not key.startswith(ours)}
    command = [ROOT / "integration/programs/isolated.sh", python, "-m", "test", "-v"]
    command += ["--fail-env-changed", f"--timeout={TIMEOUT}", file]
    # A file, since a test may leave a child behind that would keep a pipe open.
    with tempfile.TemporaryFile() as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        process = subprocess.Popen(
            command, env={**env, **switches}, preexec_fn=_as_from_a_terminal, **streams
        )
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
    # 2 is a plain failure. A crash must count even if cases fail without us too.
    if status != 2 or not failed:
        failed.add(f"{file} (status {status})")
    return failed, text


def is_expected(case, version):
    return any(re.search(pattern, case) and version in only for pattern, only, _ in EXPECTED)


def compare(python, bare, version, file, switches):
    """The regressions in `file`, the cases that fail for a listed reason, those that fail without
    us too, and the output with names on."""
    suspects, output = run(python, file, switches)
    expected, anyway = set(), set()
    for _ in range(ROUNDS):
        if suspects:
            anyway |= run(bare, file, {})[0] & suspects
            expected |= {case for case in suspects - anyway if is_expected(case, version)}
            suspects -= anyway | expected
        if suspects:
            failed, output = run(python, file, switches)
            suspects &= failed
    return suspects, expected, anyway, output
