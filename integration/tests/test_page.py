"""The HTML page, in a real browser."""

import base64
import gzip
import json
import re
import shutil
import time

import pytest
from support.browser import use_page
from support.clocks import clock_comparison
from support.command import Command
from support.machine import PROGRAMS

SLOW_LINE = "total = sum(map(fractions.Fraction, range(500)))"
SLOW = "add_fractions (app.py)"


def record(lab, command, *flags, arguments=()):
    if not (lab.folder / "app.py").exists():
        shutil.copy(PROGRAMS / "my_code.py", lab.folder / "app.py")
    command.run("record", *flags, "--", command.python, "app.py", *arguments)


def widths(seen):
    return {label: width for label, _, width in reversed(seen["boxes"])}


def description(path):
    packed = re.search('id="description-data">(.*?)<', path.read_text())[1]
    return gzip.decompress(base64.b64decode(packed)).decode()


@pytest.mark.compares_clocks
def test_the_first_screen_has_the_answer_and_the_views_follow_each_other(lab, command):
    record(lab, command, "-o", "out.html")
    first, zoomed, back, chosen, everything, native, found, inverted, thread, listed = use_page(
        lab,
        "out.html",
        ["click", "#flame button[title^='count']"],
        ["goBack"],
        ["click", "#table-body button:has-text('main')"],
        ["uncheck", "[name=mine]"],
        ["check", "[name=native]"],
        ["fill", "#search", "FRACTION."],
        ["check", "[name=inverted]"],
        ["selectOption", "[name=threads]", "thread-1"],
        ["click", "#hot-lines button:has-text('range(20000)]')"],
    )
    assert re.search(r"app\.py\s+\d+ samples, .* recorded in", first["header"])
    assert SLOW_LINE in first["hotLines"][0] and first["selected"] == [SLOW] * 3
    with clock_comparison():
        assert widths(first)[SLOW] == pytest.approx(0.57, abs=0.1)
    (time,) = [time for time, _, text in first["source"] if SLOW_LINE in text]
    with clock_comparison():
        assert int(time.split()[0]) == pytest.approx(300, abs=30)
    assert widths(zoomed)["count (app.py)"] == 1 and SLOW not in widths(zoomed)
    assert back["boxes"] == first["boxes"]
    assert chosen["selected"] == ["main (app.py)"] * 3 and chosen["callees"][0][1] == SLOW
    assert [row[1] for row in chosen["callers"]] == ["<module> (app.py)"]
    assert "fractions.py" not in str(first["boxes"]) and "fractions.py" in str(everything["boxes"])
    assert ".so" not in str(everything["boxes"]) and ".so" in str(native["boxes"])
    assert all("Fraction." in row[2] for row in found["table"])
    with clock_comparison():
        assert float(found["matched"][:4]) > 25
    (caller,) = [row for label, row, _ in inverted["boxes"] if label == "<module> (app.py)"][:1]
    assert caller > 2 and SLOW not in widths(thread)
    assert [text.strip() for _, _, text in listed["marked"]] == ["[None for _ in range(20000)]"]


def test_it_works_by_keyboard_in_the_dark_and_in_a_narrow_window(lab, command):
    record(lab, command, "--wall", "-o", "out.html")
    keys = [["press", "ArrowDown"]] * 3 + [["press", "Enter"], ["escape"]]
    first, running, *_, zoomed, out, dark, narrow = use_page(
        lab,
        "out.html",
        ["selectOption", "[name=time]", "running"],
        ["focus", "#flame button"],
        *keys,
        ["emulateMedia", {"colorScheme": "dark"}],
        ["setViewportSize", {"width": 380, "height": 700}],
    )
    assert "[waiting: lock]" in widths(first) and "waiting" not in str(running["boxes"])
    assert widths(zoomed)[SLOW] == 1 and out["boxes"] == running["boxes"]
    assert dark["background"] != first["background"] and not narrow["overflows"]


def test_only_source_that_is_known_to_have_run_is_in_the_page(lab, command):
    page = lab.folder / "out.html"
    record(lab, command, "-o", page, "-o", "saved.pb.gz")
    assert SLOW_LINE in description(page) and "SECRET" not in description(page)
    command.run("report", "saved.pb.gz", "-o", page, "--no-source")
    assert SLOW_LINE not in description(page)
    source = lab.folder / "app.py"
    text = source.read_text()
    source.write_text(text.replace("500", "501"))
    command.run("report", "saved.pb.gz", "-o", page)
    assert "range(50" not in description(page) and "has changed since" in description(page)
    source.write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    record(lab, command, "-o", page)
    assert f'[17,"        {SLOW_LINE}"]' in description(page)


def test_source_that_was_edited_after_the_program_started_is_not_shown(lab, command):
    source = lab.folder / "app.py"
    source.write_text("def work():\n    while True: pass\nprint(flush=True)\nwork()\n")
    process = lab.start(command.python, source)
    process.read_line()
    # The kernel keeps both the start of a process and the date of a file only to a tick of 10 ms.
    time.sleep(0.03)
    source.write_text("def work():\n    other_text\n")
    command.run("record", "-p", process.pid, "-d", 0.2, "-o", "out.html")
    assert "other_text" not in description(lab.folder / "out.html")


def test_a_file_that_is_not_python_source_is_never_in_the_page(lab):
    command = Command(lab, "3.11")
    (lab.folder / "passwords").write_text("other_text\n" * 20)
    names = json.dumps(["work", str(lab.folder / "passwords"), "work"])
    command.run("record", "-o", "out.html", "--", command.python, PROGRAMS / "renamed.py", names)
    page = description(lab.folder / "out.html")
    assert "work (passwords)" in page and "other_text" not in page


def test_markup_stays_text(lab):
    command = Command(lab, "3.11")
    name = "</script><img src=x onerror=alert(2)> STACK-DATA \"'é蛇"
    (lab.folder / "a<b>.py").write_text(f"# {name}\n" * 20)
    names = json.dumps([name, str(lab.folder / "a<b>.py"), "<b>"])
    command.run("record", "-o", "out.html", "--", command.python, PROGRAMS / "renamed.py", names)
    _, seen = use_page(lab, "out.html", ["click", "#table-body button:has-text('STACK-DATA')"])
    assert f"{name} (a<b>.py)" in widths(seen) and seen["scripts"] == 3
    assert name in str([row[2] for row in seen["source"]][0])


@pytest.mark.compares_clocks
def test_a_comparison_has_the_largest_change_first(lab, command):
    for work in 1, 4:
        record(lab, command, "-o", f"{work}.pb.gz", arguments=[work])
    command.run("diff", "1.pb.gz", "4.pb.gz", "-o", "out.html")
    after, before = use_page(lab, "out.html", ["selectOption", "[name=threads]", "thread-0"])
    with clock_comparison():
        assert after["table"][0][-1] == "count (app.py)" and "noise" in after["table"][1][0]
        assert widths(after)["count (app.py)"] > 2 * widths(before)["count (app.py)"]


def test_a_relative_name_is_not_taken_for_a_file_in_our_own_folder(lab):
    command = Command(lab, "3.6")
    (lab.folder / "sub").mkdir()
    (lab.folder / "job.py").write_text("other_text\n")
    (lab.folder / "sub/job.py").write_text("sum(range(5000000))\n")
    command.run(
        "record", "-o", "out.html", "--", "sh", "-c", 'cd sub && "$0" job.py', command.python
    )
    page = description(lab.folder / "out.html")
    assert "<module> (job.py)" in page and "other_text" not in page
