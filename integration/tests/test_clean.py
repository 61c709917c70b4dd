"""`perftramp clean` removes only the files of exited processes. Also tests shell completions."""

import os
import shutil

import pytest
from support.command import ordinary_user, perftramp
from support.lab import DEEP, JITDUMP, map_path, wait_until
from support.machine import need


@pytest.fixture
def user():
    # Run as any existing user, `clean` would remove the files of other tests and programs.
    need(os.geteuid() == 0, "root, to become a user that has no other files")
    with ordinary_user() as pair:
        yield pair


def files_of(lab, pid):
    return {*lab.files.glob(f"*-{pid}[-.]*"), *filter(os.path.exists, [map_path(pid)])}


def test_only_this_users_files_of_exited_processes_are_removed(user):
    command, as_user = user
    lab, program = command.lab, command.profiled("in_program")
    dead = [lab.run(*program, env=setup.env, **as_user).pid for setup in (DEEP, JITDUMP)]
    lab.run("touch", lab.files / f"jitted-{dead[1]}-1.so", lab.files / "perf-notes.map", **as_user)
    lab.run("ln", "-s", "perf-notes.map", lab.files / f"jit-{dead[0]}.dump", **as_user)
    foreign = lab.run(*program, env=DEEP.env).pid
    living = lab.start(*command.profiled("on_request"), env=DEEP.env, **as_user)
    living.read_line()

    def present():
        return set().union(
            lab.files.iterdir(), *(files_of(lab, it) for it in [*dead, foreign, living.pid])
        )

    before = present()
    removable = {path for pid in dead for path in files_of(lab, pid) if not path.is_symlink()}
    assert {path.suffix for path in removable} == {".map", ".so", ".tree", ".dump"}
    assert set(command.run("clean", "--dry-run", **as_user).out.split()) == set(map(str, removable))
    assert present() == before
    assert f"removed {len(removable)} files" in command.run("clean", **as_user).err
    assert present() == before - removable


@pytest.mark.parametrize("child", ["visible", "hidden"])
def test_an_image_stays_while_a_child_maps_it(user, child):
    command, as_user = user
    lab = command.lab
    process = lab.start(*command.profiled("orphan", child), env=DEEP.env, **as_user)
    parent, orphan = map(int, process.read_line().split())
    lab.pids.add(orphan)
    process.wait()
    images = set(lab.files.glob(f"perftramp-{parent}-*"))
    command.run("clean", **as_user)
    assert files_of(lab, parent) == images != set()

    process.finish()
    wait_until(lambda: command.run("clean", **as_user) and not any(lab.files.iterdir()), "its end")


def test_bash_completes_commands_flags_and_formats(lab):
    script = """
        source <("$1" completions bash)
        shift
        COMP_WORDS=(perftramp "$@") COMP_CWORD=$#
        _perftramp perftramp "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"
        echo "${COMPREPLY[@]}"
    """
    for words, expected in [
        (["re"], "record report"),
        (["record", "--dur"], "--duration"),
        (["report", "--format", "s"], "svg speedscope"),
    ]:
        assert lab.run("bash", "-c", script, "bash", perftramp(), *words).out == f"{expected}\n"


@pytest.mark.long
@pytest.mark.parametrize("shell", ["zsh", "fish"])
def test_other_shells_accept_their_scripts(lab, shell):
    need(shutil.which(shell), shell)
    script = lab.run(perftramp(), "completions", shell).out
    (lab.folder / "script").write_text(script)
    assert "keep-data" in script and lab.run(shell, "-n", "script").err == ""
