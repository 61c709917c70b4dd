"""Tests `perftramp run`, LD_PRELOAD and the C API, on interpreters without the package."""

import os
import re
import shutil

import pytest
from support.command import THROUGH_PERF, perftramp
from support.compiler import compiled
from support.files import names_in_output, qualnames, read_map
from support.formats import read_folded, weight_under
from support.install import python_with_wheel, python_without_wheel
from support.lab import MAP, map_path
from support.machine import PROGRAMS, ROOT, need, run_tool
from support.matrix import INTERPRETERS, SUPPORTED_RANGE
from support.perf import CPU_CLOCK, assert_nearly_all
from support.preload import base_python, compile_c_program, libpython, library, linked_host

PLUGIN = PROGRAMS / "plugin.py"
CHAIN = ["<module>", "Tool.apply", "leaf"]
OFF = {"PYTHONPERFSUPPORT": None}


def run(lab, *command, **options):
    return lab.run(perftramp(), "run", "--", *command, **options)


def names(lab, done):
    assert done.err == ""
    return set(qualnames(names_in_output(lab, MAP, done.pid)))


def test_the_embedding_programs_frames_are_callers_of_the_python_ones(lab, perf, version):
    host = compiled(ROOT / "examples/embedding/host.c", version, embed=True)
    perf.data = lab.folder / "perf.data"
    record = [perf.program, "record", "--no-bpf-event", "-N", *CPU_CLOCK, *MAP.record]
    run(lab, *record, "-o", perf.data, "--", host, PLUGIN)
    samples = perf.busy_samples()
    lab.pids.update(it.pid for it in samples)
    above = [it.frames[: it.frames.index(it.python[0])] if it.python else [] for it in samples]
    assert_nearly_all([it.chain for it in samples], CHAIN)
    assert_nearly_all([{"_start", "main", "run_plugin"} <= set(it) for it in above], True)


@pytest.mark.parametrize("flags", [[], [THROUGH_PERF]], ids=["own", "perf"])
def test_record_profiles_an_embedded_interpreter(lab, flags):
    host = compiled(PROGRAMS / "hosts.c", "3.7", embed=True)
    lab.run(perftramp(), "record", "-o", "out.folded", *flags, "--", host, "isolated", PLUGIN)
    assert weight_under(read_folded(lab.folder / "out.folded"), *CHAIN) > 80


def test_a_host_without_site_or_environment_gets_function_names(lab, version):
    host = compiled(PROGRAMS / "hosts.c", version, embed=True)
    done = run(lab, host, "isolated", PLUGIN, env={"PERFTRAMP_DIR": None})
    assert names(lab, done) >= set(CHAIN)


def test_names_work_after_the_interpreter_restarts(lab, version):
    host = compiled(PROGRAMS / "hosts.c", version, embed=True)
    assert names(lab, run(lab, host, "restarted", PLUGIN)) >= {"JSONDecoder", *CHAIN}


@pytest.mark.parametrize("scope", ["global", "local", "deep"])
@pytest.mark.parametrize("version", ["3.6", "3.11"])
def test_a_libpython_that_is_loaded_late_gets_function_names(lab, version, scope):
    host = compile_c_program(lab, PROGRAMS / "late_host.c", "-ldl")
    assert names(lab, run(lab, host, libpython(version), scope, PLUGIN)) >= set(CHAIN)


@pytest.mark.parametrize("version", INTERPRETERS)
def test_isolated_interpreters_get_function_names(lab, version):
    assert names(lab, run(lab, base_python(version), "-I", "-S", PLUGIN)) >= set(CHAIN)


def test_ld_preload_obeys_the_settings_and_applies_to_children(lab, perf, setup):
    shell = ["sh", "-c", '"$@" & wait', "sh", base_python("debian"), "-S", PLUGIN]
    perf.record(setup, "env", f"LD_PRELOAD={library()}", *shell)
    samples = perf.busy_samples()
    lab.pids.update(it.pid for it in samples)
    assert_nearly_all([it.chain for it in samples], CHAIN)


def test_the_preloaded_library_does_nothing_unless_enabled(lab):
    done = lab.run(
        base_python("3.9"), PLUGIN, env={"LD_PRELOAD": library(), "PYTHONPERFSUPPORT": "0"}
    )
    assert not lab.has_written(map_path(done.pid))


def test_a_forked_child_that_calls_nothing_and_has_no_image_gets_its_own_map(lab):
    code = "import os\nif os.fork() == 0: os.write(1, b'%d' % os.getpid()); os._exit(0)\nos.wait()"
    child = int(run(lab, base_python("3.8"), "-c", code, env={"PERFTRAMP_IMAGE": "0"}).out)
    lab.pids.add(child)
    assert "py::<module>:<string>" in names_in_output(lab, MAP, child)


def test_a_program_without_python_runs_unchanged(lab):
    # The script shows its descriptors, threads, signal handlers, input and exit status.
    script = "ls /proc/$$/fd; grep -E '^(Threads|SigCgt|SigIgn)' /proc/$$/status; cat; exit 7"
    plain, done = lab.run("sh", "-c", script, status=7), run(lab, "sh", "-c", script, status=7)
    assert (done.out, done.err) == (plain.out, "")
    assert not lab.has_written(map_path(done.pid)) and not any(lab.files.iterdir())


def test_a_program_with_address_sanitizer_still_starts(lab):
    (lab.folder / "empty.c").write_text("int main(void) { return 0; }")
    assert run(lab, compile_c_program(lab, lab.folder / "empty.c", "-fsanitize=address")).err == ""


def test_an_old_interpreter_keeps_running_with_one_warning(lab):
    done = run(lab, base_python("3.5"), "-c", "print(6 * 7)")
    assert done.out == "42\n"
    assert re.fullmatch(
        rf"perftramp: this is Python 3\.5.*{re.escape(SUPPORTED_RANGE)}.*\n", done.err
    )


def test_a_setgid_host_ignores_the_variable(lab):
    need(os.geteuid() == 0, "root, to make a setgid program")
    host = shutil.copy(linked_host(ROOT / "examples/embedding/host.c", "3.9"), lab.folder)
    assert names(lab, lab.run(host, PLUGIN, env=MAP.env)) >= set(CHAIN)
    os.chown(host, 0, 12345)
    os.chmod(host, 0o2755)
    need(not os.statvfs(host).f_flag & os.ST_NOSUID, "a folder that allows setgid")
    assert not lab.has_written(map_path(lab.run(host, PLUGIN, env=MAP.env).pid))


@pytest.mark.parametrize("version", ["3.6", "debian"])
def test_a_preloaded_and_an_installed_copy_act_as_one(lab, python):
    done = run(lab, python, PROGRAMS / "two_copies.py")
    seen, lines = done.result, names_in_output(lab, MAP, done.pid)
    assert (seen["copies"], seen["before"], seen["after"]) == (2, True, False)
    images = [path for path in seen["status"]["images"] if path.endswith(".so")]
    assert seen["status"]["active"] and len(images) == 1
    assert qualnames(lines).count("first") == 1 and "second" not in qualnames(lines)


@pytest.mark.parametrize("version", ["3.6", "debian"])
@pytest.mark.parametrize("other", ["", 'const char *_perftramp_version(void) { return "99.0.0"; }'])
def test_the_package_refuses_a_preloaded_copy_of_another_version(lab, python, other):
    source, copy = lab.folder / "other.c", lab.folder / "other.so"
    source.write_text(
        f"void perftramp_activate(void) {{}}\nvoid PyInit__native(void) {{}}\n{other}"
    )
    run_tool(["cc", "-shared", "-fPIC", "-o", copy, source])

    code = "import perftramp\nprint(perftramp.status()['reason'])\nperftramp.activate()"
    done = lab.run(python, "-c", code, env={"LD_PRELOAD": str(copy), **OFF}, status=1)
    assert "another version of perftramp" in done.out and "install that version" in done.out
    assert f"RuntimeError: {done.out}" in done.err


def test_run_keeps_other_preloads_and_works_from_a_path_with_spaces(lab):
    prefix = lab.folder / "my tools"
    shutil.copytree(python_with_wheel("3.9").parents[1], prefix, symlinks=True)
    code = "import os\ndef probe(): print(os.environ['LD_PRELOAD'])\nprobe()"
    command = [prefix / "bin/perftramp", "run", python_without_wheel("3.9"), "-c", code]
    done = lab.run(*command, env={"LD_PRELOAD": "libm.so.6"})
    assert done.out.startswith("libm.so.6:") and "probe" in names(lab, done)


def test_run_says_what_is_missing(lab):
    assert "cannot run no-such-program" in run(lab, "no-such-program", status=127).err
    (lab.folder / "bin").mkdir()
    alone = shutil.copy(perftramp(), lab.folder / "bin")
    assert "install the wheel" in lab.run(alone, "run", "true", status=1).err


def test_a_linked_host_names_python_and_its_own_code(lab, perf):
    perf.record(MAP, linked_host(ROOT / "examples/embedding/linked.c", "3.9"), PLUGIN, env=OFF)
    samples = perf.samples()
    lab.pids.update(it.pid for it in samples)
    assert_nearly_all([it.chain for it in perf.busy_samples()], CHAIN)
    assert sum(it.frames[-1:] == ["generated::count_down"] for it in samples) >= 20


def test_the_c_api_works_and_explains_misuse(lab, version):
    packages = library(version).parents[1]
    code = ["sh", "-c", 'echo "1000 10 stale" >/tmp/perf-$$.map; exec "$0"']
    (lab.folder / "sitecustomize.py").write_text("import _perftramp_boot")
    env = {"PYTHONPATH": f"{lab.folder}:{packages}"}
    done = lab.run(*code, linked_host(PROGRAMS / "c_api.c", version), env=env)
    rows = [line.split("|") for line in done.out.splitlines()]
    results = {label: int(result) for label, result, _ in rows}
    failures = {
        "early": "after Py_Initialize",
        "two lines": "line feed",
        "no name": "3 to 65534 bytes",
        "bad back end": "invalid backend: dtrace",
        "no GIL": "PyGILState_Ensure",
    }
    assert {label for label, result in results.items() if result == -1} == set(failures)
    assert {label for label, result in results.items() if result == 1} == {"exception kept", "on"}
    for label, _, message in rows:
        assert {**failures, "off": "not activated"}.get(label, "") in message
    assert names(lab, done) & {"while_on", "while_off", "after_restart"} == {
        "while_on",
        "after_restart",
    }
    own = [name for _, _, name in read_map(map_path(done.pid)) if not name.startswith("py::")]
    threads = [f"{prefix} {number}" for prefix in ["first", "second"] for number in range(500)]
    assert sorted(own) == sorted(["before Python", *threads])


def test_the_library_exports_only_its_entry_points():
    symbols = run_tool(["nm", "--dynamic", "--defined-only", "--format=just-symbols", library()])
    declared = re.findall(
        r"^\w.*?(perftramp_\w+)\(", library().with_name("perftramp.h").read_text(), re.M
    )
    private = {"PyInit__native", "init_native", "__gmon_start__"}
    private |= {"_perftramp_serve", "_perftramp_version"}
    assert set(symbols.split()) == {*declared, *private}
