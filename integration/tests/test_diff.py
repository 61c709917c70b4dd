"""`perftramp diff` says what has changed between two profiles, and what is only noise."""

import re
from xml.etree import ElementTree

import pytest
from support.command import Command
from support.formats import SVG
from support.install import PROGRAMS

PROGRAM = PROGRAMS / "my_code.py"


def rows(table):
    """Return each function's name, its change in seconds, and whether that is marked as noise."""
    found = re.findall(r"^ *([-+][\d.]+) s .*%  (noise| {5})  (\S+)", table, re.M)
    return [(name, float(change), mark == "noise") for change, mark, name in found]


def test_the_function_that_does_more_is_first_although_everything_has_moved(lab):
    for folder, version, work, first_lines in ("old", "3.9", 1, ""), ("new/src", "3.13", 4, "\n\n"):
        (lab.folder / folder).mkdir(parents=True)
        (lab.folder / folder / "app.py").write_text(first_lines + PROGRAM.read_text())
        command = Command(lab, version)
        program = [command.python, lab.folder / folder / "app.py", work]
        command.run(
            "record", "--lines", "-o", f"{work}.pb.gz", "-o", f"{work}.folded", "--", *program
        )
    for before in "1.pb.gz", "1.folded":
        first, *others = rows(command.run("diff", before, "4.pb.gz", "--my-code").out)
        assert first == ("count", pytest.approx(0.3, abs=0.04), False)
        assert all(is_noise for _, _, is_noise in others)
    assert rows(command.run("diff", "1.pb.gz", "4.pb.gz").out)[0][0] == "count"
    said = command.run("diff", "1.pb.gz", "4.pb.gz", "--fail-above", 20, status=1).err
    assert re.search(r"count \(.* has grown by [56]\d\.\d%", said)
    command.run("diff", "1.pb.gz", "4.pb.gz", "--fail-above", 100)
    command.run("diff", "4.pb.gz", "1.pb.gz", "--fail-above", 50, "-o", "out.svg")
    groups = ElementTree.parse(lab.folder / "out.svg").iter(f"{SVG}g")
    fills = {it[0].text.split()[0]: it.find(f"{SVG}rect").get("fill") for it in groups}
    assert fills["count"] != fills["add_fractions"]


def test_twenty_pairs_of_identical_runs_raise_no_alarm(command):
    """The program does a fixed amount of work, so its time varies with the machine."""
    program = "def a(): sum(range(N))\ndef b(): sum(range(2 * N))\ndef c(): sum(range(3 * N))\n"
    program += "N = 20000\nfor _ in range(80): a(); b(); c()"
    for run in range(5):
        command.run("record", "-o", f"{run}.pb.gz", "--", command.python, "-c", program)
    for before, after in [(one, other) for one in range(5) for other in range(5) if one != other]:
        found = rows(
            command.run("diff", f"{before}.pb.gz", f"{after}.pb.gz", "--fail-above", 1).out
        )
        assert all(is_noise for _, _, is_noise in found)


def test_what_cannot_be_compared_is_refused_with_the_reason(command):
    for name, flags in ("cpu", []), ("wall", ["--wall"]), ("faults", ["-e", "page-faults"]):
        command.run("record", *flags, "-o", f"{name}.pb.gz", "--", *command.profiled("deep"))
    for arguments, reason in [
        (["wall.pb.gz"], "has CPU time .* the second elapsed time"),
        (["faults.pb.gz"], "the second page-faults events"),
        (["cpu.pb.gz", "-o", "out.folded"], r"\.txt, \.svg or \.html"),
        (["cpu.pb.gz", "-f", "table", "-o", "cpu.pb.gz"], "would be overwritten"),
    ]:
        assert re.search(reason, command.run("diff", "cpu.pb.gz", *arguments, status=1).err)
