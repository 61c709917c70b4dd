"""`record` and `doctor` use what the kernel allows an ordinary user's perf, and no more."""

import os
import re
import resource
import shutil
import struct
from pathlib import Path

import pytest
from support.command import ordinary_user
from support.formats import weight_under
from support.machine import need, provisioned

CAP_SYSLOG, CAP_PERFMON = 34, 38
CPUS = os.sysconf("SC_NPROCESSORS_ONLN")


def sysctl(name):
    return int(Path("/proc/sys/kernel", name).read_text())


@pytest.fixture
def user():
    need(os.geteuid() == 0, "root, to become a user that has no other recordings")
    need(sysctl("perf_event_paranoid") == 2, "perf_event_paranoid at 2")
    with ordinary_user() as pair:
        yield pair


def test_a_perf_with_file_capabilities_samples_the_kernel(user):
    command, as_user = user
    perf = command.lab.folder / "perf"
    need(not os.statvfs(perf.parent).f_flag & os.ST_NOSUID, "a /tmp that is not mounted nosuid")
    shutil.copy(provisioned("perf/system"), perf)
    # What `setcap cap_perfmon,cap_syslog=ep` writes: struct vfs_cap_data, revision 2, effective.
    permitted = 1 << CAP_PERFMON | 1 << CAP_SYSLOG
    capabilities = struct.pack("<5I", 0x02000001, 0, 0, permitted >> 32, 0)
    os.setxattr(perf, "security.capability", capabilities)
    options = {"env": {"PATH": f"{perf.parent}:{os.environ['PATH']}"}, **as_user}

    done, stacks = command.record(command.profiled("in_kernel"), **options)
    assert "time in the kernel is left out" not in done.err
    assert sum(weight for stack, weight in stacks.items() if "(kernel)" in stack[-1]) > 50
    assert "may sample user and kernel code" in command.run("doctor", **options).out


def with_lockable_kilobytes_per_cpu(kilobytes):
    limit = kilobytes * 1024 * CPUS
    need(sysctl("perf_event_mlock_kb") == 516, "the default perf_event_mlock_kb")
    need(limit <= resource.getrlimit(resource.RLIMIT_MEMLOCK)[1] % 2**64, "a higher ulimit -l")
    return {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_MEMLOCK, (limit, limit))}


def test_the_buffers_use_both_allowances_of_locked_memory(user):
    command, as_user = user
    options = {**with_lockable_kilobytes_per_cpu(512), **as_user}
    assert " --mmap-pages=1024K " in command.run("record", "-n", "--", "true", **options).out
    assert weight_under(command.record(command.profiled("in_fork"), **options)[1], "leaf") > 100


def test_a_second_recording_takes_the_locked_memory_that_is_left(user):
    command, as_user = user
    options = {**with_lockable_kilobytes_per_cpu(300), **as_user}
    record = [command.program, "record", "--", *command.profiled("on_request")]
    first = command.lab.start(*record, **options)
    first.read_line()
    assert weight_under(command.record(command.profiled("in_fork"), **options)[1], "leaf") > 0

    options = {**with_lockable_kilobytes_per_cpu(0), **as_user}
    done = command.run("record", "--", "true", status=1, **options)
    assert re.search(r"cannot lock .*ulimit -l.*perf_event_mlock_kb", done.err), done.err
    first.write_line()
    first.finish()
