"""What an earlier release wrote can still be read. See stored/README.md."""

import re
import tarfile

import pytest
from support.command import path_with_perf, with_own_tmp
from support.files import qualnames, read_image, read_jitdump, read_map
from support.formats import functions, read_folded, weight_under
from support.machine import ROOT
from support.matrix import by_default

FORMATS = [1, 2]
SAMPLES = 10
CHAIN = ["<module>", "Cart.total", "Cart.prices", "outer", "outer.<locals>.inner", "leaf"]
#: The Python frames of every sample, by recording.
RECORDINGS = {
    "mixed": CHAIN,
    "deep": CHAIN,
    "lines": CHAIN,
    "flat": ["leaf"],
    "jitdump": CHAIN,
    "map": CHAIN,
}
OUTPUTS = ROOT / "integration/stored/format-1-outputs"
#: The Python frames of every sample, by the name of a pprof file and its folded twin.
PROFILES = {"all-frames": CHAIN, "deep": CHAIN, "lines": CHAIN, "flat": ["leaf"]}
#: The line of each function of CHAIN. The first release gave the innermost one its `def` line.
LINES = ["22", "8", "11", "19", "16", "7"]
#: The samples of the `--keep-data` recording: all, those under `leaf`, and those in its bytecode.
KEPT_SAMPLES, KEPT_IN_LEAF, KEPT_IN_BYTECODE = 16, 14, 9
TASKS = ROOT / "integration/stored/format-2-outputs/tasks.pb.gz"


def archive_of(file_format):
    return ROOT / f"integration/stored/format-{file_format}.tar.xz"


def run_beside_stored_files(lab, file_format, script, *arguments, env=None):
    """The archive is unpacked in a private /tmp. No other process is visible, because perf would
    look for the files in the /tmp of any process that has a recorded process's id.

    `report` distrusts a file that was created well after its recording. So the recordings are
    touched last, which makes them the newest files however long the unpacking takes.
    """
    unpack = 'tar --no-same-owner -xJf "$1" -C /tmp && touch /tmp/stored/*.data'
    unpacked = with_own_tmp(f'{unpack} && shift && exec "$@"')
    alone = ["unshare", "--pid", "--mount-proc", "--kill-child", "sh", "-ec", script, "sh"]
    return lab.run(*unpacked, archive_of(file_format), *alone, *arguments, env=env)


@pytest.mark.parametrize("recording", RECORDINGS)
@pytest.mark.parametrize("file_format", FORMATS)
def test_report_reads_every_sample_of_a_stored_recording(lab, command, file_format, recording):
    script = f'"$1" report /tmp/stored/{recording}.data --python-only -f folded >out.folded'
    done = run_beside_stored_files(lab, file_format, script, command.program)
    ((stack, samples),) = read_folded(command.folded).items()
    assert (functions(stack), samples) == (RECORDINGS[recording], SAMPLES)
    assert any(label.endswith("chain.py:8)") for label in stack) == (recording == "lines")
    assert "warning" not in done.err
    assert done.err.count("calls are overstated") == 1


@pytest.mark.parametrize("build", by_default("system", among=["system", "conda"]))
@pytest.mark.parametrize("recording", RECORDINGS)
@pytest.mark.parametrize("file_format", FORMATS)
def test_stock_perf_reads_every_sample_of_a_stored_recording(lab, file_format, recording, build):
    prepare = (
        "perf inject --jit -i $1 -o perf.data" if recording == "jitdump" else "cp $1 perf.data"
    )
    script = f"{prepare}\nperf script -i perf.data --no-inline -F tid,ip,sym"
    path, env = f"/tmp/stored/{recording}.data", path_with_perf(lab, build)
    done = run_beside_stored_files(lab, file_format, script, path, env=env)
    innermost_first = RECORDINGS[recording][::-1]
    assert re.findall(r" py::([^:]+):/tmp/stored/", done.out) == innermost_first * SAMPLES


@pytest.mark.parametrize("extension", ["pb.gz", "folded"])
@pytest.mark.parametrize("profile", PROFILES)
def test_report_finds_the_python_frames_of_a_stored_profile(command, profile, extension):
    done, stacks = command.report(OUTPUTS / f"{profile}.{extension}", "--python-only")
    ((stack, samples),) = stacks.items()
    assert (functions(stack), samples) == (PROFILES[profile], SAMPLES)
    assert re.findall(r"\.py:(\d+)\)", ";".join(stack)) == (LINES if profile == "lines" else [])
    assert "warning" not in done.err
    # Folded stacks have only counts.
    assert ("0.01 s of CPU time" in done.err) == (extension == "pb.gz")


@pytest.mark.parametrize("extension", ["pb.gz", "folded"])
def test_report_keeps_the_native_frames_and_paths_of_a_stored_profile(command, extension):
    _, stacks = command.report(OUTPUTS / f"all-frames.{extension}", "--all-frames")
    assert stacks == read_folded(OUTPUTS / "all-frames.folded")


def test_report_reads_the_threads_lines_waits_and_tasks_of_a_stored_profile(command):
    done, stacks = command.report(TASKS)
    assert "603 samples, 4.77 s of elapsed time in all threads and tasks" in done.err
    task = ["main (threads_and_tasks.py:19)", "fetcher (task)", "fetch (threads_and_tasks.py:15)"]
    assert stacks[(*task, "sleep (asyncio/tasks.py:639)", "[awaiting]")] == 318

    done, stacks = command.report(TASKS, "--thread", "sleeper")
    assert "8 samples, 0.32 s" in done.err
    assert all("nap (threads_and_tasks.py:11)" in stack for stack in stacks)
    assert weight_under(stacks, "nap", "[waiting: sleep]") == 312


def test_report_reads_a_stored_kept_recording_without_any_other_file(lab, command):
    with tarfile.open(archive_of(2)) as archive:
        (lab.folder / "kept.data").write_bytes(archive.extractfile("stored/kept.data").read())
    done, stacks = command.report("kept.data", "--python-only")
    assert (weight_under(stacks, *CHAIN), stacks.total()) == (KEPT_IN_LEAF, KEPT_SAMPLES)
    assert "warning" not in done.err


@pytest.mark.parametrize("build", by_default("system", among=["system", "conda"]))
def test_stock_perf_reads_a_stored_kept_recording(lab, build):
    script = "perf script -i /tmp/stored/kept.data --no-inline -F tid,ip,sym"
    done = run_beside_stored_files(lab, 2, script, env=path_with_perf(lab, build))
    samples = done.out.strip().split("\n\n")
    stacks = [re.findall(r" py::([^:]+):/tmp/stored/", sample) for sample in samples]
    assert len(stacks) == KEPT_SAMPLES
    # The stand-in for the interpreter has no rules for the functions that bytecode calls.
    assert stacks.count(CHAIN[::-1]) == KEPT_IN_BYTECODE


@pytest.mark.parametrize("file_format, map_count, image_count", [(1, 5, 5), (2, 6, 7)])
def test_the_stored_maps_images_and_jitdump_are_whole(lab, file_format, map_count, image_count):
    with tarfile.open(archive_of(file_format)) as archive:
        for member in archive:
            path = lab.files / member.name.rpartition("/")[2]
            path.write_bytes(archive.extractfile(member).read())
    maps = [[name for _, _, name in read_map(path)] for path in lab.files.glob("*.map")]
    images = [read_image(path) for path in lab.files.glob("*.so")]
    (dump,) = map(read_jitdump, lab.files.glob("*.dump"))
    assert (len(maps), len(images)) == (map_count, image_count)
    assert all("leaf" in qualnames(names) for names in maps)
    assert sum("leaf" in qualnames(names) for names in images) == map_count
    assert set(CHAIN) <= set(qualnames(function["name"] for function in dump["functions"]))
