"""`%%perftramp` shows the page under a notebook's cell, and a table in a terminal."""

import base64
import gzip
import html
import re

from support.formats import read_folded, weight_under
from support.install import python_with_wheel
from support.machine import PROGRAMS
from support.matrix import any_python

DEFINITION = """def squares(count):
    return sum(number * number for number in range(count))  # "<b>" & more
"""


def python():
    return python_with_wheel(any_python(), "ipykernel")


def test_a_kernel_shows_the_page_with_the_source_of_the_cells(lab):
    cells = [
        "%load_ext perftramp",
        DEFINITION,
        "%%perftramp -o out.folded\nsize = 2_000_000\ntotal = squares(size)\nsize + 1",
        "size",
        "%%perftramp\nsquares(size)\n{}['key']",
        "%%perftramp --no-such-option\nprint('has run')",
    ]
    *_, profiled, later, failed, refused = lab.run(
        python(), PROGRAMS / "notebook.py", *cells
    ).result

    assert profiled["execute_result"]["data"]["text/plain"] == "2000001"
    assert later["execute_result"]["data"]["text/plain"] == "2000000"
    frame = profiled["display_data"]["data"]["text/html"]
    found = re.fullmatch(r'<iframe sandbox="allow-scripts" [^<>]*srcdoc="([^"]*)".*', frame)
    packed = re.search(r"H4sI[\w+/=]+", html.unescape(found[1]))[0]
    description = gzip.decompress(base64.b64decode(packed)).decode()
    assert "size = 2_000_000" in description and "for number in range(count))" in description

    stacks = read_folded(lab.folder / "out.folded")
    assert weight_under(stacks, "squares") > 0.9 * stacks.total()
    assert stacks.most_common(1)[0][0][:2] == ("<module> (In[3]:3)", "squares (In[2]:2)")

    assert failed["status"] == "error" and failed["error"]["ename"] == "KeyError"
    assert "squares (In[2]" in failed["display_data"]["data"]["text/plain"]
    assert refused["status"] == "error" and "'--no-such-option'" in refused["stream"]["text"]


def test_a_terminal_shows_the_table(lab):
    cell = f"%%perftramp\n{DEFINITION}squares(2_000_000)"
    done = lab.run(python(), "-m", "IPython", "--ext=perftramp", "-c", cell)
    assert re.search(r"self +total +function\n.*% +squares \(In", done.out, re.S), done.out
    assert "<iframe" not in done.out
