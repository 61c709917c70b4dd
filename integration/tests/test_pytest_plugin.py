"""`pytest --perftramp=FILE` records a test run, with each test's id as the root of its stacks."""

import re
import shutil
from collections import Counter

import pytest
from support.formats import read_folded
from support.install import python_with_wheel
from support.machine import PROGRAMS
from support.matrix import any_python

UNESCAPED_IDS = "disable_test_id_escaping_and_forfeit_all_rights_to_community_support=true"


def run_pytest(lab, *arguments, version=None, **options):
    python = python_with_wheel(version or any_python(), "pytest", "pytest-xdist")
    shutil.copy(PROGRAMS / "profiled_tests.py", lab.folder / "test_it.py")
    (lab.folder / "pytest.ini").touch()
    return lab.run(python, "-m", "pytest", "-o", UNESCAPED_IDS, *arguments, **options)


def work_by_test(stacks):
    """Return the samples of each function that spins, by the labels at the root of its stacks."""
    found = Counter()
    for stack, count in stacks.items():
        names = [label.partition(" (")[0] for label in stack]
        if "spin" in names:
            test = re.fullmatch(r"test_it.py::(.*) \(test\)", stack[0])
            phase = stack[1] if stack[1] in ("[set-up]", "[teardown]") else ""
            found[test and test[1], phase, names[names.index("spin") - 1]] += count
    return found


@pytest.mark.parametrize("workers", [0, 2])
def test_each_sample_is_under_its_test(lab, command, workers):
    done = run_pytest(lab, "--perftramp=out.pb.gz", "--perftramp=out.html", "-n", workers)
    _, stacks = command.report("out.pb.gz")
    work = work_by_test(stacks)
    (odd_id,) = {test for test, _, _ in work if test and "<b>" in test}
    (plain_id,) = {test for test, _, _ in work if test and "b 1" in test}
    expected = {
        (None, "", "outside"): 96 * max(workers, 1),
        ("test_with_fixture", "[set-up]", "first"): 96,
        ("test_with_fixture", "", "test_with_fixture"): 193,
        ("test_with_fixture", "[teardown]", "second"): 96,
        (plain_id, "", "first"): 96,
        (odd_id, "", "second"): 96,
        ("test_thread", "", "first"): 96,
        ("test_child", "", "second"): 96,
    }
    assert work == pytest.approx(expected, rel=0.3)
    assert odd_id.endswith("é]") and "\x1b" not in odd_id + done.out
    assert "<b>" not in (lab.folder / "out.html").read_text()
    assert not any("pytest_cmdline_main" in "".join(it) for it in stacks if "(test)" in it[0])

    hottest = r"0\.[34]\ds  test_it.py::test_with_fixture\n +\d+% in spin \(.*blocks.py:\d+\)"
    assert re.search(hottest, done.out), done.out
    assert re.search(r"::test_sleep\n(.*% in .*\n)? +mostly waiting", done.out), done.out
    assert "wrote out.pb.gz, out.html" in done.out and done.err == ""


@pytest.mark.parametrize("version", ["3.6", any_python()])
def test_the_options_of_record_apply(lab, version):
    arguments = ["--perftramp=out.folded", "--perftramp-options=--wall -F 100", "-k", "sleep"]
    done = run_pytest(lab, *arguments, version=version)
    assert re.search(r"% in test_sleep \(test_it.py:\d+\), mostly ", done.out), done.out
    stacks = read_folded(lab.folder / "out.folded")
    under_test = sum(count for stack, count in stacks.items() if "test_sleep (test)" in stack[0])
    assert under_test == pytest.approx(30, rel=0.4)


def test_a_bad_option_stops_the_run_before_any_test(lab):
    done = run_pytest(lab, "--perftramp=out.doc", status=4, env={"TMPDIR": lab.files})
    assert "--perftramp: cannot tell the format" in done.err and "passed" not in done.out
    assert list(lab.files.iterdir()) == []


@pytest.mark.parametrize("variables", [{}, {"PYTHONPERFSUPPORT": "1"}])
def test_without_the_option_the_plugin_imports_nothing_and_causes_no_warning(lab, variables):
    (lab.folder / "test_modules.py").write_text(
        "import sys\ndef test():\n"
        "    assert '_perftramp_pytest' in sys.modules\n"
        f"    assert ('perftramp' in sys.modules) == {bool(variables)}\n"
    )
    done = run_pytest(lab, "-W", "error", "test_modules.py", env=variables)
    assert "warning" not in done.out.lower()
