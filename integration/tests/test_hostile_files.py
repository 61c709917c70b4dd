"""Whatever happens to our files, the program finishes, and what was written stays valid."""

import os
import shutil
import signal
import stat

import pytest
from programs.checks import deny_write_execute
from support.attach import let_it_work, switch
from support.command import THROUGH_PERF
from support.files import (
    names_in_images,
    names_in_output,
    output_path,
    qualnames,
    read_image,
    read_jitdump,
    read_map,
)
from support.formats import read_folded, weight_under
from support.lab import DEEP, JITDUMP, MAP, map_path
from support.machine import PROGRAMS, need
from support.matrix import BUILTIN_SUPPORT, by_default
from support.perf import assert_nearly_all
from support.preload import library

HOSTILE = PROGRAMS / "hostile.py"


def new_names(count):
    return {f"new_{number}" for number in range(count)}


def need_root():
    need(os.geteuid() == 0, "root")


def run_in_own_tmp(lab, python, setup, *arguments, options, kind="tmpfs"):
    """Run with a /tmp mounted with `options`. Check its files, and return all the names in them."""
    kept = os.open(lab.files, os.O_RDONLY)
    script = f'"$@" && for it in /tmp/*; do [ ! -f "$it" ] || cp "$it" /proc/self/fd/{kept}; done'
    env = {**setup.env, "TMP_OPTIONS": options, "TMP_TYPE": kind, "PERFTRAMP_DIR": None}
    command = [PROGRAMS / "isolated.sh", "sh", "-c", script, "sh", python, HOSTILE, *arguments]
    done = lab.run(*command, env=env, pass_fds=[kept])
    os.close(kept)
    names = [name for path in lab.files.glob("*.so") for name in read_image(path)]
    names += [name for path in lab.files.glob("*.map") for _, _, name in read_map(path)]
    names += [
        it["name"] for path in lab.files.glob("*.dump") for it in read_jitdump(path)["functions"]
    ]
    return done, set(qualnames(names))


def test_entries_from_before_an_exec_are_removed(lab, python, setup):
    done = lab.run(python, HOSTILE, "exec_again", setup.variable, env=setup.env)
    names = qualnames(names_in_output(lab, setup, done.pid))
    assert new_names(5) <= set(names) and "before_exec_0" not in names and done.err == ""


def before_builtin_support(version):
    """Return what `perftramp run` adds to the environment, for an interpreter that has perf support
    of its own. With the variable alone, that support meets the obstacle before we are loaded."""
    preload = {"LD_PRELOAD": library().with_name("_preload.so")}
    return preload if version in BUILTIN_SUPPORT else {}


def put_file_in_the_way(lab, python, setup, kind, env=()):
    path, env = output_path(lab, setup, "PID"), {**setup.settings, **dict(env)}
    done = lab.run(python, HOSTILE, "put_file_in_the_way", kind, path, setup.variable, env=env)
    return done, output_path(lab, setup, done.pid)


def test_an_old_file_at_our_path_is_emptied(lab, python, setup):
    done, path = put_file_in_the_way(lab, python, setup, "stale")
    assert b"stale" not in path.read_bytes() and done.err == ""
    assert new_names(5) <= set(qualnames(names_in_output(lab, setup, done.pid)))


@pytest.mark.parametrize("setup", [MAP, DEEP])
@pytest.mark.parametrize("how", ["open", "closed"])
def test_entries_of_another_jit_stay_in_the_map(lab, python, setup, how):
    done = lab.run(python, HOSTILE, "beside_another_jit", how, env=setup.settings)
    names = [name for _, _, name in read_map(map_path(done.pid))]
    assert [it for it in names if it.startswith("other")] == [f"other_{it}" for it in range(500)]
    assert new_names(500) <= set(qualnames(names)) and "stale" not in qualnames(names)


def test_the_jitdump_of_another_jit_is_not_overwritten(lab, python):
    done = lab.run(python, HOSTILE, "beside_another_dump")
    assert "PERFTRAMP_DIR" in done.result
    assert output_path(lab, JITDUMP, done.pid).read_text() == "theirs"


@pytest.mark.parametrize("kind", ["symlink", "hardlink", "fifo", "directory", "foreign"])
def test_nothing_at_our_path_is_followed_overwritten_or_waited_on(
    lab, python, version, setup, kind
):
    if kind == "foreign":
        need_root()
    (lab.folder / "victim").write_text("precious")
    done, path = put_file_in_the_way(lab, python, setup, kind, before_builtin_support(version))
    if kind == "directory":
        path.rmdir()
    else:
        assert stat.S_ISFIFO(path.stat().st_mode) or path.read_text() == "precious"
    (warning,) = done.err.splitlines()
    assert str(path) in warning and "remove it" in warning
    # The image still has the names, without the map.
    assert setup.uses_jitdump or new_names(5) <= set(qualnames(names_in_images(lab, done.pid)))


OBSTACLES = ["foreign", "symlink", "hardlink", "fifo", "directory"]


def prepare_obstacle(lab, kind):
    if kind == "foreign":
        need_root()
    (lab.folder / "victim").write_text("precious")


def assert_obstacle_is_unchanged(kind, pid):
    path = map_path(pid)
    if kind == "directory":
        path.rmdir()
    else:
        assert stat.S_ISFIFO(path.stat().st_mode) or path.read_text() == "precious"


@pytest.mark.parametrize("version", by_default("3.9", "3.13"))
@pytest.mark.parametrize(
    "kind, how", [*((kind, "package") for kind in OBSTACLES), ("foreign", "sys"), ("foreign", "c")]
)
def test_an_explicit_activation_gives_names_without_the_map(lab, perf, python, kind, how):
    prepare_obstacle(lab, kind)
    arguments = ["activate_past_an_obstacle", kind, how]
    done = perf.record(MAP, python, HOSTILE, *arguments, env={MAP.variable: None})
    lab.pids.add(done.result["pid"])
    assert_obstacle_is_unchanged(kind, done.result["pid"])
    (warning,) = done.warnings
    assert "remove it" in warning and done.result["active"] and done.result["map"] is None
    assert_nearly_all([sample.chain[-1:] for sample in perf.busy_samples()], ["leaf"])


@pytest.mark.parametrize("version", by_default("3.9", "3.13"))
@pytest.mark.parametrize("kind", ["foreign", "fifo"])
def test_a_running_process_gets_names_without_the_map(lab, perf, command, python, kind):
    prepare_obstacle(lab, kind)
    process = lab.start(python, HOSTILE, "activate_past_an_obstacle", kind, "from outside")
    process.read_line()

    command.run("record", "-p", process.pid, "-d", 0.3, "-o", command.folded, THROUGH_PERF)
    stacks = read_folded(command.folded)
    assert weight_under(stacks, "leaf") > 0.8 * sum(stacks.values())

    assert "are enabled" in switch(lab, "attach", process)
    with perf.attached(MAP, process.pid):
        let_it_work(process.pid, 20)
    assert_nearly_all([sample.chain[-1:] for sample in perf.busy_samples()], ["leaf"])
    assert_obstacle_is_unchanged(kind, process.pid)


def test_a_closed_descriptor_is_opened_again_and_its_number_left_alone(lab, python, setup):
    done = lab.run(python, HOSTILE, "closed_descriptors", env=setup.env)
    assert (lab.folder / "mine").read_bytes() == b"" and done.err == ""
    assert new_names(1500) <= set(qualnames(names_in_output(lab, setup, done.pid)))


@pytest.mark.parametrize("limit", ["near", "zero"])
def test_a_file_size_limit_raises_no_signal(lab, python, setup, limit):
    done = lab.run(python, HOSTILE, "size_limit", limit, env=setup.env)
    (warning,) = done.err.splitlines()
    assert "ulimit -f" in warning and "ulimit -f" in str(done.result["problems"])
    assert "before_4" in qualnames(names_in_output(lab, setup, done.pid))
    assert setup.uses_jitdump or "before_4" in qualnames(names_in_images(lab, done.pid))


def test_a_file_size_limit_of_zero_prevents_activation(lab, python, setup):
    done = lab.run(python, HOSTILE, "size_limit_at_start", setup.backend, env=setup.settings)
    assert not done.result["active"] and list(lab.files.iterdir()) == []


def test_a_warning_into_a_closed_pipe_raises_no_signal(lab, python, setup):
    assert lab.run(python, HOSTILE, "warning_into_closed_pipe", env=setup.env).result["problems"]


def test_a_full_disk_gets_one_warning_and_keeps_earlier_names(lab, python, setup):
    done, names = run_in_own_tmp(lab, python, setup, "full_disk", options="size=2m")
    (warning,) = done.err.splitlines()
    assert "free some space" in warning and "before_4" in names


@pytest.mark.parametrize("options", ["ro", "noexec"])
def test_a_read_only_or_noexec_folder_gets_one_warning(lab, python, setup, options):
    done, names = run_in_own_tmp(lab, python, setup, "many", options=options)
    (warning,) = done.err.splitlines()
    assert "/tmp" in warning
    works = options == "noexec" and not setup.uses_jitdump
    assert (done.result["active"], new_names(3000) <= names) == (works, works)
    assert not list(lab.files.glob("*.so"))


@pytest.mark.parametrize("setup", [MAP, DEEP])
def test_images_work_where_blocks_cannot_be_reserved(lab, python, setup):
    done, _ = run_in_own_tmp(lab, python, setup, "many", options="rw", kind="ramfs")
    assert (
        new_names(3000) <= set(qualnames(names_in_images(lab, done.result["pid"])))
        and done.err == ""
    )


@pytest.mark.slow
def test_deleted_files_are_reported_and_written_again_on_request(perf, python, setup):
    done = perf.record(setup, python, HOSTILE, "deleted", setup.backend)
    (warning,) = done.warnings
    assert "deleted" in warning and "deleted" in str(done.result["problems"])
    assert_nearly_all([it.chain[-2:] for it in perf.busy_samples()], ["again", "leaf"])


@pytest.mark.parametrize("how", ["plain", "inheritable"])
def test_a_warning_does_not_go_into_a_file_that_took_stderrs_number(lab, python, setup, how):
    env = {**setup.env, "PERFTRAMP_MAX_NAMES": 2000}
    assert lab.run(python, HOSTILE, "stderr_reused", how, env=env).result["problems"]
    assert (lab.folder / "mine").read_bytes() == b""


@pytest.mark.parametrize("spare", [16, 2100, 9000])
def test_running_out_of_memory_does_not_end_the_program(lab, python, setup, spare):
    done = lab.run(
        python, HOSTILE, "out_of_memory", spare, env={**setup.env, "MALLOC_ARENA_MAX": 1}
    )
    (warning,) = done.warnings
    assert "out of memory" in warning


def denying(when, version, env=()):
    """The restriction is inherited, so it is in force before the interpreter starts."""
    if when == "after":
        return {"env": dict(env)}
    return {
        "preexec_fn": deny_write_execute,
        "env": {**before_builtin_support(version), **dict(env)},
    }


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.slow
def test_names_come_from_an_image_where_memory_cannot_become_executable(
    perf, python, version, setup, when
):
    # The default folder is the only one where a perf with libdw finds jitted code.
    env = {"PERFTRAMP_DIR": None} if setup.uses_jitdump else {}
    options = denying(when, version, env)
    done = perf.record(setup, python, HOSTILE, "no_executable_memory", when, **options)
    chain = ["<module>", "run_named", "no_executable_memory", "last", "leaf"]
    assert_nearly_all([it.chain for it in perf.busy_samples()], chain)
    assert done.warnings == []


@pytest.mark.parametrize("when", ["before", "after"])
def test_without_executable_memory_the_program_runs_unprofiled(lab, python, version, setup, when):
    env = {**setup.env, "PERFTRAMP_IMAGE": "0"}
    done = lab.run(python, HOSTILE, "no_executable_memory", when, **denying(when, version, env))
    assert len(done.err.splitlines()) == 1 and "executable" in done.result["reason"]


@pytest.mark.parametrize("how, status", [("kill", -signal.SIGKILL), ("exit", 0)])
def test_no_name_is_lost_when_the_process_ends_abruptly(lab, python, setup, how, status):
    done = lab.run(python, HOSTILE, "die", how, env=setup.env, status=status)
    names = names_in_output(lab, setup, done.pid)
    assert {*new_names(1500), "last", "die.<locals>.<lambda>"} <= set(qualnames(names))
    assert setup.uses_jitdump or sorted(names_in_images(lab, done.pid)) == sorted(names)


@pytest.mark.parametrize("when", ["at_once", "after_a_call", "in_place"])
@pytest.mark.slow
def test_a_worker_that_drops_root_still_writes_names(lab, python, setup, when):
    need_root()
    done, names = run_in_own_tmp(lab, python, setup, "drop_root", when, options="rw")
    assert new_names(3000) <= names and done.result["problems"] == []


def test_a_setgid_interpreter_ignores_the_environment(lab, python, version, setup):
    need_root()
    # A venv's interpreter is known by its folder.
    privileged = python.with_name(f"setgid-{os.getpid()}")
    shutil.copy(python.resolve(), privileged)
    try:
        os.chown(privileged, 0, 65534)
        privileged.chmod(0o2755)
        by_variable = lab.run(privileged, PROGRAMS / "status.py", env=setup.env)
        by_option = lab.run(privileged, "-X", setup.backend, PROGRAMS / "status.py", env=setup.env)
    finally:
        privileged.unlink()
    assert not by_variable.result["active"]
    # The interpreter's own support obeys the variable, and writes its map until we stop it.
    assert version in BUILTIN_SUPPORT or not lab.has_written(map_path(by_variable.pid))
    assert by_option.result["mode"] == ("mixed" if setup.uses_jitdump else "deep")
    assert list(lab.files.iterdir()) == []
