"""Everything that perftramp 0.1.0 offered still works. Later versions may add to it, so these tests
ignore what they do not know, and are never changed to suit a new version.

released_crates.rs does the same for the public items of the Rust crates.
"""

import shutil

import pytest
from support.files import read_map
from support.formats import READERS, read_folded, weight_under
from support.lab import map_path
from support.machine import PROGRAMS, need
from support.preload import base_python, linked_host

RELEASED = PROGRAMS / "released"
CHAIN = PROGRAMS / "chain.py"
#: The ending that chooses each format.
FORMATS = {
    "svg": ".svg",
    "table": ".txt",
    "folded": ".folded",
    "speedscope": ".speedscope.json",
    "firefox": ".firefox.json",
    "pprof": ".pb.gz",
}


def test_the_python_functions(lab, python):
    assert lab.run(python, RELEASED / "python_api.py").err == ""


def test_the_c_functions(lab):
    done = lab.run(linked_host(RELEASED / "released_c_api.c", "3.9"))
    names = [name for _, _, name in read_map(map_path(done.pid))]
    assert {"generated code", "py::embedded:<string>"} <= set(names)


def test_the_switches_and_variables(lab, command):
    def status(*options, **variables):
        return lab.run(command.python, *options, RELEASED / "variables.py", env=variables).result

    def with_names(**variables):
        return status(PYTHONPERFSUPPORT=1, **variables)

    assert status()["active"] is False
    assert with_names()["backend"] == status("-X", "perf")["backend"] == "perf"
    assert status(PYTHON_PERF_JIT_SUPPORT=1)["backend"] == "perf_jit"
    assert status("-X", "perf_jit")["backend"] == "perf_jit"

    modes = {mode: with_names(PERFTRAMP_MODE=mode) for mode in ["mixed", "deep", "flat"]}
    assert [it["mode"] for it in modes.values()] == list(modes)
    assert with_names(PERFTRAMP_MODE="deep", PERFTRAMP_LINES=1)["lines"] is True
    assert with_names(PERFTRAMP_IMAGE=0)["images"] == []
    (lab.folder / "other").mkdir()
    images = with_names(PERFTRAMP_DIR=lab.folder / "other")["images"]
    assert images and all(it.startswith(f"{lab.folder}/other/perftramp-") for it in images)

    assert with_names(PERFTRAMP_MAX_NAMES=50)["names"] <= 52 < modes["mixed"]["names"]
    few_nodes = with_names(PERFTRAMP_MODE="deep", PERFTRAMP_MAX_NODES=50)
    assert few_nodes["nodes"] < 200 < modes["deep"]["nodes"]
    few_copies = with_names(PERFTRAMP_MODE="flat", PERFTRAMP_FLAT_MB=1)
    assert few_copies["flat_mb"] <= 1 and few_copies["copies"] < modes["flat"]["copies"]


@pytest.mark.parametrize(
    "flags",
    [
        "-o out.folded -f folded -F 499 -e cpu-clock -d 100 --mode mixed --all-frames",
        "--output out.folded --format folded --rate 499 --event cpu-clock --duration 100 "
        "--mode deep --lines --python-only --perf-arg=--mmap-pages=1M",
        "-o out.folded --mode flat",
    ],
)
def test_record_with_a_command(command, flags):
    command.run("record", *flags.split(), "--", command.python, CHAIN)
    assert "leaf" in command.folded.read_text()


def test_record_without_flags_and_as_a_dry_run(lab, command):
    for flag in ["-n", "--dry-run"]:
        assert "perf record" in command.run("record", flag, "--", command.python, CHAIN).out
    command.run("record", command.python, CHAIN)
    assert "leaf" in (lab.folder / "flame.svg").read_text()


def test_attach_detach_and_record_with_a_process(lab, command):
    target = lab.start(*command.profiled("forever"))
    target.read_line()
    command.run("attach", "--timeout", 60, target.pid)
    for flag in ["-p", "--pid"]:
        command.run("record", flag, target.pid, "-d", 0.5, "-o", command.folded)
        assert weight_under(read_folded(command.folded), "leaf") > 0
    command.run("detach", "--timeout", 60, target.pid)
    assert target.poll() is None


def test_report_in_every_format(lab, command):
    command.record_and_keep([command.python, CHAIN])
    assert "leaf (" in command.run("report").out
    for name, ending in FORMATS.items():
        by_ending, by_flag = lab.folder / f"out{ending}", lab.folder / f"out.{name}-by-flag"
        command.run("report", "perf.data", "-o", by_ending, "-e", "cpu-clock", "--all-frames")
        command.run("report", "--output", by_flag, "--format", name, "--event", "cpu-clock")
        for path in by_ending, by_flag:
            if name == "table":
                assert "leaf (" in path.read_text()
            else:
                assert weight_under(READERS[by_ending.name](path), "leaf") > 0
    command.run("report", "-o", "out.pprof")
    assert weight_under(READERS["out.pb.gz"](lab.folder / "out.pprof"), "leaf") > 0
    assert ";leaf (" in command.run("report", "-f", "folded", "-o", "-", "--python-only").out


def test_run(lab, command):
    assert command.run("run", "--print-library").out.endswith(".so\n")
    done = command.run("run", "--", base_python("3.9"), CHAIN)
    assert f"py::Cart.total:{CHAIN}" in [name for _, _, name in read_map(map_path(done.pid))]


def test_callgrind(lab, command):
    need(shutil.which("valgrind"), "valgrind")
    for flags, name in [([], "callgrind.out"), (["-o", "a"], "a"), (["--output", "b"], "b")]:
        command.run("callgrind", *flags, "--", "true")
        assert (lab.folder / name).read_text().startswith("# callgrind format")


def test_doctor_clean_completions_help_and_version(command):
    assert "perftramp record" in command.run("doctor", "--python", command.python).out
    for flag in ["-n", "--dry-run"]:
        assert "would remove" in command.run("clean", flag).err
    for shell in ["bash", "elvish", "fish", "powershell", "zsh"]:
        assert "keep-data" in command.run("completions", shell).out
    for words in ["-h", "--help", "help", "help record", "record -h", "record --help"]:
        assert "Usage:" in command.run(*words.split()).out
    for flag in ["-V", "--version"]:
        assert command.run(flag).out.startswith("perftramp ")
