"""Every output format has the same correct figures, and escapes special characters in names."""

import json
import math
import re
from xml.etree import ElementTree

import pytest
from support.clocks import clock_comparison
from support.command import ENDED_THREADS, THROUGH_PERF, Command, warnings
from support.compiler import compiled
from support.formats import (
    READERS,
    SVG,
    firefox_samples,
    functions,
    svg_boxes,
    weight_under,
)
from support.machine import PROGRAMS, ROOT

SHARES = {"small": 10, "medium": 30, "large": 60}
NAME = "# a;b <script>alert(1)</script> \"'&amp; é蛇 \x1b[31m]]> 12"
SHOWN = r"""# a\x3bb <script>alert(1)</script> "'&amp; é蛇 \x1b[31m]]> 12"""
FILE = "/x (/y);\x07 <b>.py"
THREAD = "1/1;<i>\x1b[2J\nz"


@pytest.mark.compares_clocks
def test_shares_are_right_in_every_format(lab, record_property):
    command = Command(lab)
    done, _ = command.record_and_keep([command.python, PROGRAMS / "shares.py", 1.5])
    assert warnings(done) == ""
    found = {}
    for name, read in READERS.items():
        command.run("report", "-o", name)
        stacks = read(lab.folder / name)
        whole = weight_under(stacks, "<module>", "main")
        found[name] = {it: 100 * weight_under(stacks, "main", it, "spin") / whole for it in SHARES}
    rows = re.findall(r"^ *([\d.]+)% +([\d.]+)%  (\w+) \(", command.run("report").out, re.M)
    own, total = ({row[2]: float(row[column]) for row in rows} for column in (0, 1))
    found["table"] = {it: 100 * total[it] / total["main"] for it in SHARES}
    record_property("shares", found)
    with clock_comparison():
        assert found == dict.fromkeys(found, pytest.approx(SHARES, abs=3))
        assert own["spin"] > 0.97 * total["main"] and own["large"] < 1


# CPython's own support escapes nothing.
@pytest.mark.parametrize("flags", [[], [THROUGH_PERF]], ids=["own", "perf"])
@pytest.mark.parametrize("version", ["3.11", "3.13"])
def test_special_characters_in_names_are_escaped(lab, version, flags):
    command = Command(lab, version)
    names = json.dumps([NAME, FILE, THREAD])
    command.record_and_keep(
        [command.python, PROGRAMS / "renamed.py", names], "--title=--></title><script>", *flags
    )
    lab.pids.update(
        map(int, re.findall(rb"/jit-(\d+)\.dump", (lab.folder / "perf.data").read_bytes()))
    )

    def canonical(text):
        return text.replace(r"\x3b", ";").replace(r"\x23", "#")

    label = canonical(rf"{SHOWN} (x (/y);\x07 <b>.py)")
    for name, read in READERS.items():
        command.run("report", "-o", name)
        labels = {canonical(label) for stack in read(lab.folder / name) for label in stack}
        assert label in labels, name
        assert r"1/1;<i>\x1b[2J\x0az (thread)" in labels, name
    table = command.run("report").out
    assert label in canonical(table)
    assert not re.search(r"[\x00-\x09\x0b-\x1f]", table)

    command.run("report", "-o", "out.svg", "--title", "</text><script>\x1b")
    page = ElementTree.parse(lab.folder / "out.svg")
    assert not any("</text>" in script.text for script in page.iter(f"{SVG}script"))
    assert any("</text><script>" in (text.text or "") for text in page.iter(f"{SVG}text"))


def test_interpreter_frames_are_hidden_and_extension_frames_stay(lab):
    command, example = Command(lab), ROOT / "examples/callback"
    env = {"PYTHONPATH": compiled(example / "integrator.cpp", "3.9").parent}
    _, stacks = command.record_and_keep(
        [command.python, example / "signal_energy.py"], "--mode=mixed", env=env
    )
    whole = sum(stacks.values())
    native = ["integrate", "numerics::Simpson::integrate", "numerics::Simpson::sample"]
    chain = ["<module>", "main", "SquareWave.energy", *native, "SquareWave.power"]
    assert weight_under(stacks, *chain) > 0.3 * whole
    assert any("main (callback/signal_energy.py)" in stack for stack in stacks)

    _, stacks = command.report("--python-only")
    assert sum(stacks.values()) == whole
    assert weight_under(stacks, "SquareWave.energy", "SquareWave.power") > 0.3 * whole
    assert not any(".so" in label for stack in stacks for label in stack)

    _, stacks = command.report("--all-frames")
    assert weight_under(stacks, "main", "_PyEval_EvalFrameDefault") > 0.8 * whole
    assert any(f"main ({example}/signal_energy.py)" in stack for stack in stacks)

    under_energy = r"SquareWave\.energy .*\n( {18}.*\n)*? {18}.*%  numerics::Simpson::sample \("
    assert re.search(under_energy, command.run("report").out)


def test_each_kind_of_code_has_the_colour_that_the_legend_gives_it(lab):
    command = Command(lab)
    done = command.run("record", "--", *command.profiled("in_kernel"))
    kinds = {
        "my code": r"profiled\.py\)$",
    }
    kinds.update({"native code": r"\.so[.\d]*\)$", "kernel": r"\(kernel\)$"})
    if "time in the kernel is left out" in done.err:
        del kinds["kernel"]
    text = (lab.folder / "flame.svg").read_text()
    legend = {
        name: bytes.fromhex(it) for it, name in re.findall(r'#(\w+)">██</tspan> ([\w ]+)', text)
    }

    def nearest(colour):
        return min(legend, key=lambda name: math.dist(legend[name], colour))

    boxes = svg_boxes(lab.folder / "flame.svg")
    for kind, pattern in kinds.items():
        assert {nearest(box[4]) for box in boxes if re.search(pattern, box[3])} == {kind}


def test_timeline_formats_keep_threads_and_order(lab):
    command = Command(lab)
    command.record_and_keep(command.profiled("family"))
    threads = json.loads(command.run("report", "--format", "firefox").out)["threads"]

    def span(function):
        return [
            (thread["pid"], thread["tid"], times[0], times[-1])
            for thread in threads
            if (times := [it[0] for it in firefox_samples(thread) if function in functions(it[1])])
        ]

    (thread,), (fork,), programs = span("in_thread"), span("in_fork"), span("in_program")
    assert thread[0] != thread[1] and fork[0] == fork[1] != thread[0]
    assert thread[2] + 100 < thread[3] < fork[2] < fork[3] < min(it[2] for it in programs)
    assert len(programs) == 6
    profiles = json.loads(command.run("report", "--format", "speedscope").out)["profiles"]
    assert len(profiles) == len(threads)
    assert sum(thread["name"] != ENDED_THREADS for thread in threads) == 9
