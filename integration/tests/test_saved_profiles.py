"""A profile can be kept and sent, says in the file how it may mislead, and survives a mishap."""

import gzip
import os
import re
import resource
import shutil
import signal

import pytest
from support.command import DEFAULT_RATE, THROUGH_PERF, ordinary_user, warnings, with_own_tmp
from support.formats import READERS, read_folded, read_pprof, weight_under
from support.lab import map_path, wait_until
from support.machine import PROGRAMS, ROOT, run_tool

EVERY_OUTPUT = [word for name in [*READERS, "out.txt"] for word in ["-o", name]]


def test_one_recording_gives_the_same_profile_in_several_formats(lab, command):
    done = command.run(
        "record", *EVERY_OUTPUT, "-o", "-", "-f", "table", "--", *command.profiled("deep")
    )
    assert done.out == (lab.folder / "out.txt").read_text()
    weights = {
        weight_under(READERS[it](lab.folder / it), "deep") for it in ["out.svg", "out.folded"]
    }
    assert len(weights) == 1 and weights.pop() > 250
    assert "twice" in command.run("record", "-o", "a.svg", "-o", "./a.svg", "true", status=1).err


@pytest.mark.parametrize("flags", [[], [THROUGH_PERF]], ids=["own", "perf"])
def test_a_pprof_file_gives_the_same_outputs_anywhere(lab, command, flags):
    record = ["record", "--lines", *EVERY_OUTPUT, *flags]
    command.run(*record, "--", *command.profiled("family"), env={"PERFTRAMP_MAX_NAMES": 20})
    elsewhere = lab.folder / "elsewhere"
    elsewhere.mkdir()
    done = command.run("report", lab.folder / "out.pb.gz", *EVERY_OUTPUT, cwd=elsewhere)
    assert ("<too many names>" in warnings(done)) == bool(flags)
    for name, read in READERS.items():
        assert read(elsewhere / name) == read(lab.folder / name), name
    assert (elsewhere / "out.txt").read_text() == (lab.folder / "out.txt").read_text()
    raw = run_tool(["go", "tool", "pprof", "-raw", elsewhere / "out.pb.gz"])
    period = f"Period: {10**9 // DEFAULT_RATE}\n"
    for field in period, r"Time: 20\d\d-", r"Duration: \d", r"thread:\[", r"tid:\[":
        assert re.search(field, raw), field


def test_folded_stacks_are_read_back(lab, command):
    _, stacks = command.record(command.profiled("in_kernel"), "--lines", "-o", "python.folded")
    saved = lab.folder / "saved.folded"
    saved.write_bytes(b"\xef\xbb\xbf" + command.folded.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert command.report(saved)[1] == stacks
    assert weight_under(command.report(saved, "--python-only")[1], "in_kernel", "leaf") > 120


def test_the_stacks_of_pythons_own_sampler_are_read_however_they_are_saved(lab, command):
    text = (ROOT / "profiler/profile/other-tools/python-3.15.folded").read_text()
    for content in text.encode(), text.encode("utf-16"), gzip.compress(text.encode()):
        (lab.folder / "in.txt").write_bytes(content)
        done, stacks = command.report("in.txt", "--thread", "27612")
        assert weight_under(stacks, "Cart.fast") == stacks.total() == 206 and not warnings(done)

    (lab.folder / "after.txt").write_text(text.replace("slow:5 1067", "slow:5 3000"))
    done = command.run("diff", "in.txt", "after.txt", "--fail-above", 5, status=1)
    assert "slow (app.py)" in done.out


def test_a_warning_is_in_every_file(lab, command):
    env = {"PERFTRAMP_MAX_NAMES": 20}
    program = [command.python, PROGRAMS / "chain.py"]
    command.run("record", *EVERY_OUTPUT, THROUGH_PERF, "--", *program, env=env)
    for name in *READERS, "out.txt":
        content = (lab.folder / name).read_bytes()
        text = gzip.decompress(content) if name.endswith(".gz") else content
        assert re.search(rb"warning: \d+ stacks have (<|&lt;)too many names", text), name
    assert "PERFTRAMP_MAX_NAMES" in warnings(command.run("report", "out.folded"))


def test_a_pprof_file_that_is_cut_off_gives_its_first_samples(lab, command):
    command.run("record", "-o", "whole.pb.gz", "--", *command.profiled("family"))
    content = gzip.decompress((lab.folder / "whole.pb.gz").read_bytes())
    (lab.folder / "cut.pb.gz").write_bytes(gzip.compress(content, compresslevel=0)[:-500])
    done, stacks = command.report("cut.pb.gz")
    assert "its end is cut off" in warnings(done) and weight_under(stacks, "in_thread") > 120


@pytest.mark.parametrize("flags", [[], ["--perf-arg=-z"], ["--perf-arg=--threads"]], ids=str)
def test_a_kept_recording_needs_no_other_file(lab, command, flags):
    recorded, stacks = command.record_and_keep(command.profiled("family"), "--lines", *flags)
    assert weight_under(stacks, "in_thread", "leaf") > 120
    for pid in lab.pids:
        map_path(pid).unlink(missing_ok=True)
    shutil.rmtree(lab.files)
    (lab.folder / "perf.data").rename(lab.folder / "moved.data")
    done, again = command.report("moved.data")
    assert again == stacks and warnings(done) == (warnings(recorded) if flags else "")


@pytest.mark.parametrize("output", ["new.pb.gz", "old.pb.gz", "-"])
def test_what_was_recorded_survives_if_the_recorder_is_killed(lab, command, output):
    (lab.folder / "old.pb.gz").write_text("old")
    flags = ["-f", "pprof", "-o", output, "--keep-data", "kept.data"]
    record = [command.program, "record", *flags, "--", *command.profiled("forever")]
    recording = lab.start(*record, env={"TMPDIR": lab.folder})
    lab.pids.add(int(recording.read_line()))
    pattern = {"new.pb.gz": output, "old.pb.gz": "partial-*-old.pb.gz", "-": "partial-*.pb.gz"}[
        output
    ]
    (checkpoint,) = wait_until(lambda: list(lab.folder.glob(pattern)), "a checkpoint")
    os.killpg(recording.pid, signal.SIGKILL)
    recording.wait()
    assert weight_under(read_pprof(checkpoint), "forever", "leaf") > 300
    assert "is a checkpoint" in warnings(command.report(checkpoint)[0])
    done, kept = command.report("kept.data")
    assert weight_under(kept, "forever", "leaf") > 300 and "was killed" in warnings(done)
    assert (lab.folder / "old.pb.gz").read_text() == "old"


def test_a_finished_recording_leaves_no_checkpoint(lab, command):
    command.folded.write_text("old 1\n")
    record = [
        command.program,
        "record",
        "-o",
        command.folded,
        "--",
        *command.profiled("on_request"),
    ]
    recording = lab.start(*record)
    recording.write_line()
    wait_until(lambda: list(lab.folder.glob("partial-*")), "a checkpoint")
    assert "checkpoint" not in recording.finish().err + command.folded.read_text()
    assert sorted(os.listdir(lab.folder)) == ["files", "out.folded"]


@pytest.mark.parametrize("flags", [[], ["--perf-arg=--no-buffering"]], ids=["own", "perf"])
def test_what_was_recorded_survives_if_tmpdir_fills_up(lab, command, flags):
    script = 'mkdir /tmp/t && mount -t tmpfs -o size=1M none /tmp/t && TMPDIR=/tmp/t exec "$@"'
    record = [command.program, "record", "-o", "-", "-f", "folded", *flags, "--"]
    program = command.profiled("deep")
    done = lab.run(*with_own_tmp(script), *record, *program, env={"PERFTRAMP_DIR": None})
    command.folded.write_text(done.out)
    assert weight_under(read_folded(command.folded), "<module>", "deep") > (30 if flags else 250)
    assert ("the recording ends early" in warnings(done)) == bool(flags)


def test_a_recording_that_cannot_be_kept_still_gives_the_profile(command):
    def limit_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2 << 20, 2 << 20))

    flags = ["--mode=mixed", "--rate=999", "--keep-data", "kept.data", "--python-only"]
    done, stacks = command.record(
        command.profiled("deep"), *flags, preexec_fn=limit_files, status=1
    )
    command.remove_maps_after_test()
    assert weight_under(stacks, "leaf") > 250
    assert re.search("cannot write .*kept.data: File too large", done.err)
    assert weight_under(command.report("kept.data")[1], "<module>") > 0


@pytest.mark.parametrize("kind", ["frames", "text"])
def test_a_small_pprof_file_that_would_fill_the_memory_is_refused(lab, command, kind):
    def field(tag, content):
        size = len(content)
        return (
            bytes([tag << 3 | 2, *(size >> it & 127 | 128 for it in (0, 7, 14, 21)), 0]) + content
        )

    def sample(locations):
        return field(2, field(1, locations) + b"\x10\x01")

    head = field(6, b"") + field(6, b"x" * 8_000_000) + field(5, b"\x08\x01\x10\x01")
    if kind == "frames":
        body = b"".join(sample(bytes([it]) * 8_000_000) for it in range(1, 9))
    else:
        locations = (field(4, bytes([8, it]) + field(4, b"\x08\x01")) for it in range(1, 128))
        body = b"".join(locations) + sample(bytes(range(1, 128)))
    (lab.folder / "in.pb.gz").write_bytes(gzip.compress(head + body, 1))

    def limit_memory():
        resource.setrlimit(resource.RLIMIT_DATA, (900 << 20, 900 << 20))

    said = command.run("report", "in.pb.gz", preexec_fn=limit_memory, status=1).err
    assert "it has more than" in said


def test_a_program_that_may_not_be_sampled_is_not_called_idle():
    with ordinary_user() as (command, as_user):
        unreadable = shutil.copy(shutil.which("bash"), command.lab.folder / "unreadable")
        os.chmod(unreadable, 0o111)
        program = [unreadable, "-c", "for ((i = 0; i < 200000; i++)); do :; done"]
        said = command.run("record", "--", *program, status=1, **as_user).err
        assert re.search("although .* of CPU time.*as root", said)
