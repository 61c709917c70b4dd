"""No output has the program's arguments, and no kept recording has those or its environment."""

import base64
import gzip
import json
import re
import tarfile

import pytest
from support.command import THROUGH_PERF
from support.formats import READERS, weight_under
from support.lab import wait_until
from support.machine import PROGRAMS, ROOT

SECRET = "hunter2"
ARGUMENTS = [f"--password={SECRET}", f"postgres://user:{SECRET}@db/shop", SECRET]
ENVIRONMENT = {"MY_TOKEN": SECRET}
FILES = [*READERS, "out.txt", "out.html"]
ALL_OUTPUTS = [word for name in FILES for word in ["-o", name]]
SCRIPT = PROGRAMS / "shallow.py"
STORED = ROOT / "integration/stored"
#: The flags that choose who writes a kept recording, and in what form.
RECORDERS = {
    "own": [],
    "perf": [THROUGH_PERF],
    "compressed": ["--perf-arg=-z"],
    "folder": ["--perf-arg=--threads"],
    "two-events": ["--perf-arg=-etask-clock"],
}


def content_of(path):
    """Return the file's bytes, and what it holds in compressed form."""
    if path.is_dir():
        return b"".join(content_of(part) for part in path.iterdir())
    content = path.read_bytes()
    if path.suffix == ".gz":
        return gzip.decompress(content)
    if path.suffix == ".html":
        packed = re.findall(rb"H4sI[\w+/=]+", content)
        return content + b"".join(gzip.decompress(base64.b64decode(part)) for part in packed)
    if content.endswith(b"perftramp pprof1"):
        size = int.from_bytes(content[-24:-16], "little")
        return content + gzip.decompress(content[-24 - size : -24])
    return content


def files_with(lab, text, names=FILES):
    return [name for name in names if text.encode() in content_of(lab.folder / name)]


def title_of(table):
    return re.match(r"(.*): \d+ samples", table)[1]


def recorded_title(lab):
    return title_of((lab.folder / "out.txt").read_text())


def start_with_secrets(lab, command, *options):
    target = lab.start(command.python, SCRIPT, "forever", *options, *ARGUMENTS, env=ENVIRONMENT)
    assert target.read_line() == str(target.pid)
    return target


def test_no_format_has_the_arguments_of_a_command(lab, command):
    done = command.run("record", *ALL_OUTPUTS, "--", command.python, SCRIPT, *ARGUMENTS)
    assert files_with(lab, SECRET) == [] and SECRET not in done.err
    assert recorded_title(lab) == f"{command.python} {SCRIPT}"


@pytest.mark.parametrize(
    "words, title",
    [
        (["PYTHON", "-X", f"a={SECRET}", "-uBm", "shallow", SECRET], "PYTHON -m shallow"),
        (["PYTHON", "-c", f"import shallow; {SECRET!r}"], "PYTHON -c"),
        (["env", f"A={SECRET}", "PYTHON", "-m", "shallow", SECRET], "PYTHON -m shallow"),
        (["sh", "-c", f'"$0" -m shallow {SECRET}', "PYTHON"], "sh"),
    ],
    ids=["module", "code", "env", "shell"],
)
def test_the_title_is_the_program_with_its_script_or_module(lab, command, words, title):
    words = [command.python if word == "PYTHON" else word for word in words]
    command.run("record", "-o", "out.txt", "--", *words, env={"PYTHONPATH": PROGRAMS})
    assert recorded_title(lab) == title.replace("PYTHON", str(command.python))


@pytest.mark.parametrize("options", [[], ["rewrite-title"]], ids=["plain", "rewritten"])
def test_nothing_shows_the_arguments_of_a_running_process(lab, command, options):
    target = start_with_secrets(lab, command, *options)
    command.run("record", "-p", target.pid, "-d", "0.3", "--wall", *ALL_OUTPUTS)
    assert files_with(lab, SECRET) == []

    program = command.python.resolve().name if options else f"{command.python} {SCRIPT}"
    assert recorded_title(lab) == f"{program} (process {target.pid})"
    assert json.loads(command.run("dump", "--json", target.pid).out)["command"] == program
    for words in [["dump", target.pid], ["top", "-d", "1.2", "-p", target.pid]]:
        done = command.run(*words)
        assert program in done.out and SECRET not in done.out + done.err


def test_a_thread_is_not_named_after_the_arguments_in_a_rewritten_title(lab, command):
    program = [command.python, SCRIPT, "rewrite-title", *ARGUMENTS]
    flags = ["--keep-data", "perf.data", *RECORDERS["perf"], *ALL_OUTPUTS]
    command.run("record", *flags, "--", *program)
    command.remove_maps_after_test()
    assert files_with(lab, SECRET, [*FILES, "perf.data"]) == []
    assert '"name":"app"' in (lab.folder / "out.firefox.json").read_text()


def test_a_checkpoint_has_no_arguments(lab, command):
    program = [command.python, SCRIPT, "forever", *ARGUMENTS]
    recording = lab.start(command.program, "record", "-o", "out.txt", "--", *program)
    wait_until((lab.folder / "out.txt").exists, "a checkpoint")
    assert recorded_title(lab) == f"{command.python} {SCRIPT}"
    recording.terminate()
    recording.wait()


def test_the_report_of_a_stock_recording_has_no_arguments(lab, command):
    perf = ["perf", "record", "-e", "cpu-clock", "-o", "perf.data"]
    lab.run(*perf, command.python, SCRIPT, *ARGUMENTS)
    command.run("report", "perf.data", *ALL_OUTPUTS)
    assert files_with(lab, SECRET) == []
    assert recorded_title(lab) == f"{command.python} {SCRIPT}"


def test_the_arguments_in_the_files_of_an_earlier_release_are_not_passed_on(lab, command):
    with tarfile.open(STORED / "format-2.tar.xz") as archive:
        (lab.folder / "kept.data").write_bytes(archive.extractfile("stored/kept.data").read())
    profile = STORED / "format-2-outputs/tasks.pb.gz"
    for old, script in [(profile, "threads_and_tasks.py"), ("kept.data", "chain.py")]:
        assert files_with(lab, "made-up", [old]) == [old]
        command.run("report", old, *ALL_OUTPUTS)
        assert files_with(lab, "made-up") == []
        assert recorded_title(lab) == f"/tmp/stored/python3 /tmp/stored/{script}"
        assert "made-up" not in command.run("diff", old, old).out


def test_a_given_title_is_shown_and_is_saved_as_it_is(lab, command):
    title = "warning: python a.py --workers=4"
    flags = ["--title", title, "--keep-data", "perf.data", *ALL_OUTPUTS]
    command.run("record", *flags, "--", command.python, SCRIPT)
    command.remove_maps_after_test()
    assert files_with(lab, title) == [name for name in FILES if name != "out.folded"]
    for saved in ["out.pb.gz", "perf.data"]:
        assert title_of(command.run("report", saved).out) == title
    assert title_of(command.run("report", "out.pb.gz", "--title", "other").out) == "other"
    assert command.run("diff", "out.pb.gz", "perf.data", "--title", "both").out.startswith("both\n")


def test_a_callgrind_profile_has_no_arguments(lab, command):
    command.run("callgrind", "--", "true", *ARGUMENTS)
    assert "\ncmd: true\n" in (lab.folder / "callgrind.out").read_text()
    command.run("callgrind", "--title", "two\nlines", "--", "true")
    assert "\ncmd: two\\x0alines\n" in (lab.folder / "callgrind.out").read_text()


def assert_that_stock_perf_unwinds(lab, command, pid, *chain):
    """It must find the chain in nearly all of that process's samples in which perftramp has."""
    _, stacks = command.report("perf.data", "--python-only", "--process", pid)
    expected = weight_under(stacks, *chain)

    script = [
        "perf",
        "script",
        "-i",
        "perf.data",
        "--pid",
        pid,
        "--no-inline",
        "-F",
        "event,ip,sym",
    ]
    samples = [text for text in lab.run(*script).out.split("\n\n") if "task-clock" not in text]
    names = [re.findall(r" py::([^:]+):", sample)[::-1] for sample in samples]
    found = sum(stack[-len(chain) :] == list(chain) for stack in names)
    assert expected > 10 and found > 0.8 * expected


@pytest.mark.parametrize(
    "mode, recorder", [("deep", "own"), *(("mixed", recorder) for recorder in RECORDERS)]
)
def test_kept_stacks_end_before_the_arguments_and_the_environment(lab, command, mode, recorder):
    program = [command.python, SCRIPT, "family", *ARGUMENTS]
    flags = ["--mode", mode, *RECORDERS[recorder]]
    done, _ = command.record_and_keep(program, *flags, env=ENVIRONMENT)
    assert files_with(lab, SECRET, ["perf.data"]) == []
    _, forked, first = done.out.split()
    for pid in [first, forked]:
        assert_that_stock_perf_unwinds(lab, command, pid, "<module>", "work", "leaf")


@pytest.mark.parametrize("recorder", ["own", "perf"])
def test_so_do_those_of_a_running_process(lab, command, recorder):
    target = start_with_secrets(lab, command)
    flags = ["--mode", "mixed", "--keep-data", "perf.data", *RECORDERS[recorder]]
    command.run("record", "-p", target.pid, "-d", "1", *flags)
    assert files_with(lab, SECRET, ["perf.data"]) == []
    assert_that_stock_perf_unwinds(lab, command, target.pid, "work", "leaf")
