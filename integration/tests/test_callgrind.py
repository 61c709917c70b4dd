"""`perftramp callgrind`, read back by valgrind's own callgrind_annotate."""

import re
import shutil
from collections import Counter

import pytest
from support.command import perftramp
from support.machine import PROGRAMS, ROOT, need, run_tool
from support.matrix import INTERPRETERS, by_default
from support.preload import base_python

LAYERS = ROOT / "examples/layers.py"
ROW = re.compile(r" *([\d,]+) +([*>]) +(.*?)(?: \(([\d,]+)x\))?(?: \[[^][]*\])?")


class Profile:
    """The result of `perftramp callgrind`. Python functions are keyed by their qualified names."""

    def __init__(self, lab, *command, status=0, env=None):
        need(shutil.which("valgrind"), "valgrind")
        self.path = lab.folder / "counts.out"
        counting = [perftramp(), "callgrind", "-o", self.path, "--", *command]
        self.done = lab.run(*counting, status=status, env=env, timeout=600)
        options = ["--tree=calling", "--threshold=100", "--auto=no", "--show-percs=no"]
        annotated = lab.run("callgrind_annotate", *options, self.path)
        assert annotated.err == ""
        self.text = annotated.out
        self.own, self.calls, self.spent = Counter(), Counter(), Counter()
        self.python = set(re.findall(r":py::([^:]+):", self.text))
        for row in filter(None, map(ROW.fullmatch, self.text.splitlines())):
            name = row[3].partition(":py::")[2].partition(":")[0] or row[3].partition(":")[2]
            if row[2] == "*":
                caller = name
                self.own[name] += number(row[1])
            else:
                self.calls[caller, name] += number(row[4])
                self.spent[caller, name] += number(row[1])

    def reached_from(self, start):
        found, waiting = set(), [start]
        while waiting:
            current = waiting.pop()
            new = {callee for caller, callee in self.calls if caller == current} - found
            found |= new
            waiting.extend(new)
        return found


def number(text):
    return int(text.replace(",", ""))


def check_layers(profile):
    edges = [("<module>", "a"), ("a", "b"), ("b", "c")]
    assert [profile.calls[edge] for edge in edges] == [20, 40, 120]
    turns = {"a": 20 * 1000, "b": 40 * 2000, "c": 120 * 3000}
    each = [profile.own[name] / count for name, count in turns.items()]
    assert max(each) / min(each) < 1.15, each
    assert not profile.reached_from("c") & profile.python
    for caller, name in edges:
        below = sum(cost for (source, _), cost in profile.spent.items() if source == name)
        assert profile.spent[caller, name] == pytest.approx(profile.own[name] + below, rel=0.001)
    assert any("range" in callee or "Long" in callee for callee in profile.reached_from("c"))
    counted = int(re.search(r"counted (\d+) instructions", profile.done.err)[1])
    assert sum(profile.own.values()) == counted


@pytest.mark.parametrize("version", by_default("3.9", "3.15", "debian", among=INTERPRETERS))
def test_python_calls_are_edges_with_exact_counts(lab, version):
    script = lab.folder / "(1) it's 100%.py"
    shutil.copy(LAYERS, script)
    (lab.folder / "50%p").mkdir()
    profile = Profile(lab, base_python(version), "-S", script, env={"TMPDIR": lab.folder / "50%p"})
    check_layers(profile)
    first_line = LAYERS.read_text().splitlines().index("def b() -> None:") + 1
    assert f"{script.name}:py::b:{script}" in profile.text
    assert f"\ncalls=40 {first_line}\n" in profile.path.read_text()
    assert not any((lab.folder / "50%p").iterdir()) and not any(lab.files.iterdir())


def test_a_stripped_interpreter_gives_the_same_edges(lab):
    stripped = lab.folder / "python"
    sections = ["--remove-section=.gnu_debuglink", "--remove-section=.note.gnu.build-id"]
    run_tool(["objcopy", "--strip-all", *sections, base_python("debian"), stripped])
    profile = Profile(lab, stripped, "-S", LAYERS, env={"PYTHONHOME": "/usr"})
    assert any(name.startswith("0x") for name in profile.reached_from("c"))
    edges = [("<module>", "a"), ("a", "b"), ("b", "c")]
    assert [profile.calls[edge] for edge in edges] == [20, 40, 120]
    assert not profile.reached_from("c") & profile.python


@pytest.mark.parametrize("version", ["3.6", pytest.param("3.11", marks=pytest.mark.long)])
def test_forks_threads_and_new_interpreters_count_once(lab, version):
    profile = Profile(lab, base_python(version), "-S", PROGRAMS / "counted.py", status=3)
    callers = {caller: count for (caller, name), count in profile.calls.items() if name == "leaf"}
    assert callers == {"before_fork": 7, "in_child": 11, "in_parent": 13, "in_thread": 1500}
    ((bridge, count),) = [
        (it[0], n) for it, n in profile.calls.items() if it[1] == "key" and "'in_" in it[0]
    ]
    assert count == 17 and re.fullmatch(r"list_?sort.*'in_new_interpreter", bridge)
    assert bridge in profile.reached_from("in_new_interpreter")


def test_failures_are_explained_and_leave_an_earlier_profile(lab):
    need(shutil.which("valgrind"), "valgrind")
    earlier = lab.folder / "callgrind.out"
    earlier.write_text("earlier")

    def stderr_of(*arguments, **options):
        return lab.run(perftramp(), "callgrind", *arguments, **options).err

    assert "did not start" in stderr_of("no-such-program", status=127)
    assert "install the package valgrind" in stderr_of(
        "/bin/true", status=1, env={"PATH": "/nowhere"}
    )
    assert "folder does not exist" in stderr_of("-o", "missing/out", "touch", "ran", status=1)
    assert earlier.read_text() == "earlier" and not (lab.folder / "ran").exists()
    assert "no Python function" in stderr_of("true")
    assert earlier.read_text().startswith("# callgrind format")


@pytest.mark.long
def test_a_child_whose_exec_fails_does_not_count_its_parent_again(lab):
    profile = Profile(lab, base_python("3.11"), "-S", PROGRAMS / "failed_exec.py")
    assert profile.calls["<module>", "counted"] == 4 * 5


def test_the_work_before_an_exec_is_counted_under_its_own_names(lab):
    profile = Profile(lab, base_python("3.11"), "-S", PROGRAMS / "relaunch.py", "0")

    callers = {caller: count for (caller, name), count in profile.calls.items() if name == "leaf"}
    assert callers == {"first": 110, "second": 111, "third": 112}
    assert profile.calls["<module>", "run"] == 3
    counted = int(re.search(r"counted (\d+) instructions", profile.done.err)[1])
    assert sum(profile.own.values()) == counted


def test_a_command_that_fails_at_once_leaves_an_earlier_profile(lab):
    need(shutil.which("valgrind"), "valgrind")
    earlier = lab.folder / "callgrind.out"
    earlier.write_text("earlier")
    done = lab.run(
        perftramp(), "callgrind", "--", base_python("3.9"), "-S", "mistyped.py", status=2
    )
    assert earlier.read_text() == "earlier" and "callgrind.out was not replaced" in done.err
