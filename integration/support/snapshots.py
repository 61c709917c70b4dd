"""The commands whose outputs are kept in snapshots/, and the text that stands for each format."""

import base64
import gzip
import json
import re
from xml.etree import ElementTree

from .formats import SVG, read_pprof
from .machine import ROOT

FOLDER = ROOT / "integration/snapshots"
TASKS = ROOT / "integration/stored/format-2-outputs/tasks.pb.gz"
NATIVE = ROOT / "integration/stored/format-1-outputs/all-frames.pb.gz"
ONE_THREAD = ["report", TASKS, "--thread", "sleeper"]
DIFF = ["diff", FOLDER / "before.folded", FOLDER / "after.folded"]

#: The command's arguments, by the name of the output. Its extension chooses the format.
CASES = {
    "tasks.txt": ["report", TASKS],
    "native.txt": ["report", NATIVE],
    "native.folded": ["report", NATIVE],
    "thread.folded": ONE_THREAD,
    "thread.svg": ONE_THREAD,
    "thread.html": [*ONE_THREAD, "--no-source"],
    "thread.speedscope.json": ONE_THREAD,
    "thread.firefox.json": ONE_THREAD,
    "thread.pb.gz": ONE_THREAD,
    "diff.txt": DIFF,
    "diff.md": DIFF,
    "diff.svg": DIFF,
    "diff.html": DIFF,
}


def _indented(json_text):
    return json.dumps(json.loads(json_text), indent=1, sort_keys=True)


def _boxes_of_flame_graph(path):
    for group in ElementTree.parse(path).iter(f"{SVG}g"):
        box = group.find(f"{SVG}rect")
        yield " ".join([*map(box.get, ["x", "y", "width", "fill"]), group.find(f"{SVG}title").text])


def _data_of_page(path):
    encoded = dict(re.findall(r'id="(\w+)-data">([^<]*)<', path.read_text(encoding="utf-8")))
    yield _indented(gzip.decompress(base64.b64decode(encoded["description"])))
    yield gzip.decompress(base64.b64decode(encoded["stack"])).hex(" ", -4)


def readable_text(path):
    """Return an output's content, without scripts, styles, compression or perftramp's version."""
    if path.suffix == ".svg":
        lines = _boxes_of_flame_graph(path)
    elif path.suffix == ".html":
        lines = _data_of_page(path)
    elif path.suffix == ".json":
        lines = [re.sub(r"(perftramp[ @])\d[\w.-]*", r"\1VERSION", _indented(path.read_bytes()))]
    elif path.suffix == ".gz":
        lines = sorted(f"{';'.join(stack)} {count}" for stack, count in read_pprof(path).items())
    else:
        lines = path.read_text(encoding="utf-8").splitlines()
    return "".join(f"{line}\n" for line in lines)
