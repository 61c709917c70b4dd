"""A process with its own PID and mount namespaces, recorded from outside."""

import os
import shutil
from pathlib import Path

import pytest
from support.formats import read_folded, weight_under
from support.install import python_with_wheel
from support.lab import DEEP, MAP, NO_IMAGE, map_path
from support.machine import PROGRAMS, file_lock, need, run_tool
from support.perf import assert_nearly_all, seen_after_attaching

CHAIN = ["<module>", "serve", "inside", "leaf"]


@pytest.fixture(autouse=True)
def one_container_at_a_time():
    """Each is process 1, and they share /tmp, where its map is."""
    with file_lock("containers"):
        yield


def record(lab, perf, python, setup, volume=False):
    """Record a container. Return it, still running, and its process id as seen from outside."""
    need(os.geteuid() == 0, "root")
    # Its files are in a folder of its own, unless that is a volume shared with the outside.
    script = 'exec "$@"' if volume else 'mount -t tmpfs none "$PERFTRAMP_DIR" && exec "$@"'
    command = ["unshare", "--pid", "--mount-proc", "--kill-child", "sh", "-c", script, "sh"]
    if setup == NO_IMAGE:
        command.append(PROGRAMS / "isolated.sh")
    container = lab.start(*command, python, PROGRAMS / "server.py", env=setup.env)
    assert container.read_line() == "1"
    pid = int(run_tool(["pgrep", "-P", str(container.pid)]))
    lab.pids.update([pid, 1])
    with perf.attached(setup, pid):
        container.write_line("inside")
        container.read_line()
    return container, pid


def test_names_show_while_the_container_runs(lab, perf, python, setup):
    record(lab, perf, python, setup)
    expected = seen_after_attaching(setup, CHAIN, "serve")
    assert_nearly_all([it.chain for it in perf.busy_samples()], expected)


@pytest.mark.parametrize("setup", [MAP, DEEP])
def test_images_on_a_volume_give_names_after_exit(lab, perf, python, setup):
    container, _ = record(lab, perf, python, setup, volume=True)
    container.finish()
    assert_nearly_all([it.chain for it in perf.busy_samples()], CHAIN)


def test_a_map_that_is_copied_out_gives_names_after_exit(lab, perf):
    container, pid = record(lab, perf, python_with_wheel("frame-pointers"), NO_IMAGE, volume=True)
    assert_nearly_all([it.chain for it in perf.busy_samples()], CHAIN)
    shutil.copy(Path(f"/proc/{pid}/root/tmp/perf-1.map"), map_path(pid))
    container.finish()
    assert_nearly_all([it.chain for it in perf.busy_samples()], CHAIN)


def test_a_recording_has_names_where_proc_belongs_to_another_namespace(lab, command):
    need(os.geteuid() == 0, "root, for a namespace of process ids")
    program = [command.python, "-c", "import leaf; leaf.leaf()"]
    lab.run(
        "unshare",
        "--pid",
        "--fork",
        command.program,
        "record",
        "-o",
        command.folded,
        "--",
        *program,
    )

    assert weight_under(read_folded(command.folded), "<module>", "leaf") > 50
