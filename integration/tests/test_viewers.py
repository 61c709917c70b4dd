"""The flame graph and the speedscope file, in a real browser."""

import json
import re

import pytest
from support.browser import run_in_browser
from support.clocks import clock_comparison
from support.command import Command
from support.machine import PROGRAMS

pytestmark = pytest.mark.long


def look(lab, kind, name, *search):
    return run_in_browser(lab, "look.cjs", kind, lab.folder / name, f"{kind}.png", *search)


def both_files(lab, *program):
    command = Command(lab, "3.11")
    command.record_and_keep([command.python, *program])
    for name in "out.svg", "out.speedscope.json":
        command.run("report", "-o", name)


@pytest.mark.compares_clocks
def test_the_viewers_show_the_shares(lab):
    both_files(lab, PROGRAMS / "shares.py", 3)
    matched = look(lab, "svg", "out.svg", "^medium ")["matched"]
    with clock_comparison():
        assert float(re.search(r"[\d.]+", matched)[0]) == pytest.approx(30, abs=3)
    rows = look(lab, "speedscope", "out.speedscope.json")["rows"]
    totals = {name.split()[0]: total for total, _, name in rows}
    shares = [float(re.search(r"([\d.]+)%", totals[it])[1]) for it in ("small", "medium", "large")]
    with clock_comparison():
        assert shares == pytest.approx([10, 30, 60], abs=3)


def test_markup_in_names_stays_text(lab):
    name = "<script>alert(1)</script><img src=x onerror=alert(2)> \"'é蛇"
    both_files(lab, PROGRAMS / "renamed.py", json.dumps([name, "</title>", "<b>"]))
    label = f"{name} (</title>)"
    assert any(it.startswith(label) for it in look(lab, "svg", "out.svg", "script")["titles"])
    assert label in [row[2] for row in look(lab, "speedscope", "out.speedscope.json")["rows"]]
