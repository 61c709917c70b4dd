"""Reads each output format of the command, without sharing code with its writer.

Each reader returns a Counter from stacks, as tuples of labels with the outermost first, to weights.
"""

import json
import re
import shutil
from collections import Counter
from xml.etree import ElementTree

from .machine import need, run_tool

SVG = "{http://www.w3.org/2000/svg}"
FLAME = "{http://github.com/jonhoo/inferno}"


def read_folded(path):
    stacks = Counter()
    for line in path.read_text().split("\n")[:-1]:
        stack, count = line.rsplit(" ", 1)
        if not stack.startswith("# "):
            stacks[tuple(stack.split(";"))] += int(count)
    return stacks


def svg_boxes(path):
    """Return (y, start, width, label, colour) for each box, root first. Widths are in samples."""
    boxes = []
    for group in ElementTree.parse(path).iter(f"{SVG}g"):
        label = re.fullmatch(r"(.*) \([\d,]+ \w+, [\d.]+%\)", group.find(f"{SVG}title").text)[1]
        box = group.find(f"{SVG}rect").attrib
        place = (int(box["y"]), int(box[f"{FLAME}x"]), int(box[f"{FLAME}w"]))
        boxes.append((*place, label, tuple(map(int, re.findall(r"\d+", box["fill"])))))
    return sorted(boxes)


def read_svg(path):
    """Rebuild the stacks from the geometry: a sample's stack is the column of boxes over it."""
    (_, _, total, _, _), *boxes = svg_boxes(path)
    columns = [[] for _ in range(total)]
    for _, start, width, label, _ in boxes:
        for column in columns[start : start + width]:
            column.append(label)
    return Counter(map(tuple, columns))


def read_speedscope(path):
    file, stacks = json.loads(path.read_text()), Counter()
    for profile in file["profiles"]:
        assert profile["endValue"] - profile["startValue"] == sum(profile["weights"])
        for stack, weight in zip(profile["samples"], profile["weights"]):
            stacks[tuple(file["shared"]["frames"][index]["name"] for index in stack)] += weight
    return stacks


def firefox_samples(thread):
    """Yield (milliseconds, stack, weight) for each sample of a thread."""
    samples, table, time = thread["samples"], thread["stackTable"], 0
    for delta, node, weight in zip(samples["timeDeltas"], samples["stack"], samples["weight"]):
        stack = []
        while node is not None:
            function = thread["frameTable"]["func"][table["frame"][node]]
            stack.insert(0, thread["stringArray"][thread["funcTable"]["name"][function]])
            node = table["prefix"][node]
        time += delta
        yield time, tuple(stack), weight


def read_firefox(path):
    stacks = Counter()
    for thread in json.loads(path.read_text())["threads"]:
        for _, stack, weight in firefox_samples(thread):
            stacks[stack] += weight
    return stacks


def read_pprof(path):
    """Read the file with Go's own pprof."""
    need(shutil.which("go"), "Go, for pprof")
    text = run_tool(["go", "tool", "pprof", "-traces", "-sample_index=samples", path])
    stacks = Counter()
    for trace in re.split(r"^-+\+-+\n", text, flags=re.M)[1:-1]:
        # After its tags, a trace has a frame on each line, innermost first, from column 13 on. The
        # count is in the first 10 columns of its first line.
        trace = re.sub(r"\A( *(pid|tid|thread):  .*\n)*", "", trace)
        stacks[tuple(line[13:] for line in trace.split("\n")[-2::-1])] += int(trace[:10])
    return stacks


#: The reader for each output file's name.
READERS = {
    "out.svg": read_svg,
    "out.folded": read_folded,
    "out.speedscope.json": read_speedscope,
    "out.firefox.json": read_firefox,
    "out.pb.gz": read_pprof,
}


def functions(stack):
    """Return the stack's labels without the file or library that follows each in parentheses."""
    return [label.rsplit(" (", 1)[0] for label in stack]


def weight_under(stacks, *chain):
    """Return the total weight of the stacks in which these functions follow each other directly."""
    wanted = "\n".join(["", *chain, ""])
    return sum(
        weight
        for stack, weight in stacks.items()
        if wanted in "\n".join(["", *functions(stack), ""])
    )


def weight_through(stacks, *chain):
    """Like `weight_under`, but other frames may lie between the functions."""

    def has_chain(stack):
        rest = iter(functions(stack))
        return all(function in rest for function in chain)

    return sum(weight for stack, weight in stacks.items() if has_chain(stack))
