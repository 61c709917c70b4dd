"""The options that put the user's own code first, and that select parts of a profile."""

import re
import shutil

import pytest
from support.clocks import clock_comparison
from support.command import Command, warnings
from support.formats import READERS, functions, weight_under
from support.install import python_with_wheel
from support.machine import PROGRAMS, run_tool

PROGRAM = PROGRAMS / "my_code.py"
SLOW_LINE = [it.strip()[:5] for it in PROGRAM.read_text().splitlines()].index("total") + 1


def saved(command):
    return command.run("record", "--lines", "-o", "saved.pb.gz", "--", command.python, PROGRAM)


@pytest.mark.compares_clocks
def test_the_answer_is_printed_after_a_recording(command):
    answer = rf"wrote .*\n.*your own code.*\n +([\d.]+)%  add_fractions \(\S+:{SLOW_LINE}\), "
    said = saved(command).err
    found = re.search(answer + "mostly in fractions\n", said)
    assert found, said
    with clock_comparison():
        assert float(found[1]) == pytest.approx(57, abs=10), said


def test_the_code_that_starts_a_worker_is_not_mine(lab, command):
    start = (
        "import multiprocessing as m\ndef work(): sum(range(5000000))\nif __name__ == '__main__':\n"
    )
    start += (
        "    worker = m.get_context('spawn').Process(target=work); worker.start(); worker.join()"
    )
    (lab.folder / "app.py").write_text(start)
    _, stacks = command.record([command.python, "app.py"], "--my-code")
    assert weight_under(stacks, "work") > 0 and "<string>" not in str(stacks)


def test_a_package_beside_my_code_is_not_mine_even_after_it_is_removed(lab, command):
    task = lab.folder / "task"
    (task / "orm-1.0.dist-info").mkdir(parents=True)
    (task / "orm").mkdir()
    (task / "orm-1.0.dist-info/RECORD").write_text("orm/query.py,,\r\n")
    (task / "orm/query.py").write_text("def fetch(): sum(range(20000000))")
    (task / "handler.py").write_text("from orm import query\nquery.fetch()")
    command.run("record", "-o", "saved.pb.gz", "--", command.python, task / "handler.py")
    shutil.rmtree(task)

    _, stacks = command.report("saved.pb.gz", "--by", "package")
    assert max(stacks, key=stacks.get) == ("task (my code)", "orm (installed package)")


@pytest.mark.compares_clocks
def test_library_time_is_charged_to_the_line_that_called_it_in_every_format(lab, command):
    outputs = [word for name in READERS for word in ["-o", name]]
    command.run("record", "--my-code", *outputs, "--", command.python, PROGRAM)
    for name, read in READERS.items():
        stacks = read(lab.folder / name)
        labels = {label for stack in stacks for label in stack}
        assert all("my_code.py" in it or it.startswith("[") for it in labels), name
        heaviest = max(stacks, key=stacks.get)
        assert functions(heaviest) == ["<module>", "main", "add_fractions"]
        with clock_comparison():
            assert stacks[heaviest] / stacks.total() == pytest.approx(0.57, abs=0.1)


def test_filters_select_and_group(command):
    saved(command)

    def report(*flags):
        return command.report("saved.pb.gz", *flags)[1]

    whole = report()
    assert report("--focus", "add_fr").total() == weight_under(whole, "add_fractions")
    hidden = report("--hide", "fractions.py", "--python-only")
    assert hidden.total() == whole.total() and "fractions.py" not in str(hidden)
    in_thread = report("--thread", "backgr")
    assert weight_under(in_thread, "in_background") > 0.9 * in_thread.total() > 50
    grouped = report("--by", "package")
    assert [it.split(" (")[1] for it in max(grouped, key=grouped.get)] == [
        "my code)",
        "standard library)",
    ]
    assert (
        "fractions (standard library)" in command.run("report", "saved.pb.gz", "--by=package").out
    )
    said = command.run("report", "saved.pb.gz", "--process", 1, status=1).err
    assert report("--process", re.search(r"there are (\d+)", said)[1]) == whole


def test_a_filter_that_matches_nothing_names_the_nearest(command):
    done, stacks = command.record(
        [command.python, PROGRAM], "--focus", "add_fracions", "-o", "saved.pb.gz"
    )
    assert "the nearest are add_fractions" in warnings(done) and weight_under(stacks, "count") > 50
    for flags, remedy in [
        (["--hide", "fractoins"], "the nearest are fractions"),
        (["--thread", "bakground"], "the nearest are background"),
        (["--thread", "background", "--focus", "add_fractions"], "leave one of them out"),
    ]:
        assert remedy in command.run("report", "saved.pb.gz", *flags, status=1).err


def test_an_environment_inside_the_project_is_not_my_code(lab, command):
    packages = lab.folder / ".venv/lib/python3.9/site-packages"
    packages.mkdir(parents=True)
    shutil.copy(PROGRAMS / "leaf.py", packages)
    (lab.folder / "app.py").write_text("import leaf\nleaf.leaf()\n")
    env = {"PYTHONPATH": packages}
    for flag, names in ("--my-code", ["<module>"]), ("--my-code=leaf", ["<module>", "leaf"]):
        _, stacks = command.record([command.python, "app.py"], flag, env=env)
        assert functions(max(stacks, key=stacks.get)) == names


@pytest.mark.parametrize("version", ["3.6", "3.13"])
def test_an_imported_module_takes_one_frame(lab, version):
    command = Command(lab, version)
    (lab.folder / "outer.py").write_text("import inner\n")
    (lab.folder / "inner.py").write_text("import leaf\nleaf.leaf()\n")
    _, stacks = command.record([command.python, "outer.py"], env={"PYTHONPATH": PROGRAMS})
    python = [it for it in max(stacks, key=stacks.get) if ".so" not in it]
    assert python[:2] == ["<module> (outer.py)", "<module> (inner.py)"]
    assert "_bootstrap" not in str(stacks)


def test_cython_functions_have_their_python_names(lab, command):
    python = python_with_wheel("3.9", "cython")
    source = "cdef class Cart:\n    def total_price(self):\n        x = 0\n"
    source += "        for i in range(int(5e6)): x += i\n        return x\n"
    (lab.folder / "fast.pyx").write_text(source)
    run_tool([python, "-m", "cython", "-3", lab.folder / "fast.pyx"])
    headers = run_tool(
        [python, "-c", "import sysconfig as s; print(s.get_path('include'))"]
    ).strip()
    run_tool(
        [
            "gcc",
            "-shared",
            "-fPIC",
            "-I",
            headers,
            lab.folder / "fast.c",
            "-o",
            lab.folder / "fast.so",
        ]
    )
    _, stacks = command.record(
        [python, "-c", "import fast; fast.Cart().total_price()"], env={"PYTHONPATH": "."}
    )
    assert max(stacks, key=stacks.get).count("Cart.total_price (fast.so)") == 1


def test_a_lambda_and_the_line_that_has_it_are_one_answer(command):
    program = "total = sum(map(lambda it: it * it, range(2000000)))"
    said = command.run("record", "--lines", "--", command.python, "-c", program).err
    assert said.count("(<string>:1)") == 1, said
