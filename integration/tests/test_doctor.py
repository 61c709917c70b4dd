"""`perftramp doctor` reports what works, and the command that it suggests works too."""

import re
import shlex
import shutil
import sys

import pytest
from support.command import LIST_TMP, path_with_perf, perftramp, with_own_tmp
from support.install import python_with_wheel, wheel
from support.machine import PROGRAMS, provisioned


def finding(done, verdict, topic):
    found = re.findall(rf"^{verdict} +{topic} +(.*)", done.out, re.M)
    assert found, done.out
    return "\n".join(found)


def test_the_command_has_the_same_version_as_the_wheel(lab):
    assert lab.run(perftramp(), "--version").out == f"perftramp {wheel().name.split('-')[1]}\n"


@pytest.mark.parametrize(
    "version, builtin, flags",
    [
        ("3.6", None, "--call-graph dwarf"),
        ("frame-pointers", None, "-g"),
        ("3.14t", None, "--call-graph dwarf"),
        ("3.13", "1", "-k 1 --call-graph dwarf"),
    ],
)
def test_the_printed_command_gives_python_stacks(lab, python, builtin, flags):
    lab.variables["PERFTRAMP_BUILTIN"] = builtin
    odd = lab.folder / "it's a $venv"
    odd.symlink_to(python.parents[1])
    done = lab.run(perftramp(), "doctor", "--python", odd / "bin/python")
    record, *commands, report = re.findall(r"^    (.*)", done.out, re.M)
    assert shlex.split(record) == ["perftramp", "record", "--", f"{odd}/bin/python", "app.py"]
    assert f"perf record {flags} --" in commands[0]
    assert finding(done, "ok", "frame pointers").startswith("yes" if flags == "-g" else "no")

    shutil.copy(PROGRAMS / "chain.py", lab.folder / "app.py")
    # If its stdout or stdin were a pipe, perf would use that instead of perf.data.
    script = ["exec </dev/null >shown", *commands, f"{report} --stdio --no-inline -g none"]
    lab.run("bash", "-ec", "\n".join(script))
    shown = (lab.folder / "shown").read_text()
    lab.pids.update(map(int, re.findall(r"(?:jitted|perftramp)-(\d+)-", shown)))
    assert "py::Cart.total:" in shown


def test_doctor_checks_its_own_environment_and_leaves_no_file(lab):
    lab.variables["PERFTRAMP_BUILTIN"] = "1"
    script = f'"$@" && "$@" --python "$OTHER" && echo "left: $({LIST_TMP})."'
    env = {"HOME": "/tmp", "PERFTRAMP_DIR": None, "OTHER": provisioned("python/3.13")}
    done = lab.run(*with_own_tmp(script), perftramp("debian"), "doctor", env=env)
    assert str(perftramp("debian").parent) in finding(done, "ok", "interpreter")
    assert "own perf support" in finding(done, "ok", "names")
    assert done.out.endswith("left: .\n")
    micro = int(re.search(r"CPython 3\.11\.(\d+)", done.out)[1])
    assert ("__getitem__" in done.out) == (micro < 4)


def test_doctor_explains_the_limit_of_3_12s_own_support(lab):
    lab.variables["PERFTRAMP_BUILTIN"] = "1"
    done = lab.run(perftramp(), "doctor", "--python", provisioned("python/3.12"))
    assert "own perf support" in finding(done, "ok", "names")
    assert "only the innermost" in finding(done, "note", "stacks")


def test_doctor_suggests_run_for_an_interpreter_without_the_package(lab):
    doctor = [perftramp(), "doctor", "--python", provisioned("python/3.8")]
    done = lab.run(*doctor)
    assert re.search("not installed.*pip install", finding(done, "note", "names"))
    assert "every Python caller" in finding(done, "ok", "stacks")
    assert "\n    perftramp run -- perf record --call-graph dwarf " in done.out
    assert "PERFTRAMP_MODE=flat" in done.out

    done = lab.run(*doctor, env={"PERFTRAMP_MODE": "depe"}, status=1)
    assert 'PERFTRAMP_MODE is "depe"' in finding(done, "note", "names")
    assert "no Python names" in finding(done, "FAIL", "stacks")


def test_an_unsupported_interpreter_fails(lab):
    done = lab.run(perftramp(), "doctor", "--python", provisioned("python/3.5"), status=1)
    assert re.search("3.5.*use CPython 2.7 or 3", finding(done, "FAIL", "interpreter"))
    assert "perf record" not in done.out and "reads Python frames" not in done.out


def test_an_interpreter_for_another_c_library_can_still_be_recorded(lab):
    done = lab.run(perftramp(), "doctor", "--python", provisioned("python/musl"), status=1)
    assert "musllinux wheel" in finding(done, "FAIL", "stacks")
    assert "perftramp record -- " in done.out and "Profiling cannot work" not in done.out


@pytest.mark.parametrize("path", ["/bin/true", "no\x1b[2Jwhere"])
def test_a_program_that_is_not_python_fails(lab, path):
    done = lab.run(perftramp(), "doctor", "--python", path, status=1)
    assert "--python" in finding(done, "FAIL", "interpreter")
    assert "\x1b" not in done.out


def test_a_bad_setting_is_reported(lab):
    done = lab.run(perftramp(), "doctor", env={"PERFTRAMP_MODE": "depe"}, status=1)
    assert 'PERFTRAMP_MODE is "depe"; use one of' in finding(done, "FAIL", "names")


def test_without_perf_only_our_own_command_is_advised(lab):
    done = lab.run(perftramp(), "doctor", env={"PATH": lab.files}, status=1)
    assert "install linux-perf" in finding(done, "FAIL", "perf")
    assert "perftramp record -- " in done.out and "perf record" not in done.out


def test_forbidden_perf_events_fail(lab):
    forbid = [sys.executable, PROGRAMS / "forbid_perf_events.py"]
    done = lab.run(*forbid, perftramp(), "doctor", status=1)
    assert "perf_event_paranoid" in finding(done, "FAIL", "permissions")


def test_doctor_says_that_a_noexec_folder_loses_the_callers(lab):
    script = 'mount -o remount,noexec /tmp && "$@"'
    env = {"HOME": "/tmp", "PERFTRAMP_DIR": None}
    done = lab.run(*with_own_tmp(script), perftramp(), "doctor", env=env)
    assert "set PERFTRAMP_DIR" in finding(done, "note", "files")
    assert "only the innermost" in finding(done, "note", "stacks")


@pytest.mark.long
def test_doctor_says_where_jitdumps_must_be_for_libdw(lab):
    python = python_with_wheel("3.11")
    done = lab.run(perftramp(), "doctor", "--python", python, env=path_with_perf(lab, "libdw"))
    assert "unwinds with libdw" in finding(done, "ok", "perf")
    assert "unset PERFTRAMP_DIR" in finding(done, "note", "perf")
