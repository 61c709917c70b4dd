"""The variables, -X options, `sys` functions and package behave as in CPython 3.12 and 3.13."""

import pytest
from support.files import names_in_output, names_of_trampolines, qualnames, read_map
from support.install import python_with_wheel, python_without_wheel
from support.lab import FRAME_POINTERS, JITDUMP, MAP, map_path
from support.machine import PROGRAMS
from support.matrix import VERSIONS
from support.perf import assert_nearly_all

API = PROGRAMS / "api.py"
PERF, JIT = "PYTHONPERFSUPPORT", "PYTHON_PERF_JIT_SUPPORT"
FOR_READING_PTH_FILES = {"_bootlocale", "_locale", "encodings.utf_8_sig"}

ON = ["1", "2", "-1", "+1", "01", " 1", "2147483647", "-2147483648"]
OFF = ["", "0", "-0", "yes", "0x1", "1 ", "1_0", "+", "٣", "2147483648", "9" * 5000]
#: Each case is the interpreter's options, the environment, and the back end that they select.
CASES = [
    ([], {}, None),
    ([], {JIT: "1"}, "perf_jit"),
    ([], {PERF: "1", JIT: "1"}, "perf_jit"),
    (["-X", "perf"], {}, "perf"),
    (["-X", "perf=0"], {PERF: "0"}, "perf"),
    (["-X", "perf"], {JIT: "1"}, "perf_jit"),
    (["-X", "perf_jit"], {PERF: "1"}, "perf_jit"),
    (["-X", "other"], {}, None),
    (["-E"], {PERF: "1"}, None),
    (["-I"], {JIT: "1"}, None),
    (["-I", "-X", "perf"], {JIT: "1"}, "perf"),
    (["-I", "-X", "perf_jit"], {}, "perf_jit"),
    *(([], {PERF: value}, "perf") for value in ON),
    *(([], {PERF: value}, None) for value in OFF),
]


# The last case checks the table against CPython itself.
@pytest.mark.parametrize("version, builtin", [*((it, None) for it in VERSIONS), ("3.13", "1")])
def test_variables_and_options_choose_the_back_end(lab, python, version, builtin):
    for options, variables, backend in CASES:
        env = {**variables, "PERFTRAMP_DIR": None, "PERFTRAMP_BUILTIN": builtin}
        done = lab.run(python, *options, "-c", "pass", env=env)
        made = {
            "perf": map_path(done.pid),
            "perf_jit": map_path(0).with_name(f"jit-{done.pid}.dump"),
        }
        found = [name for name, path in made.items() if lab.has_written(path)]
        # 3.12 knows of no jitdump, so its own support starts with a map, before we stop it.
        if version == "3.12" and found == ["perf", "perf_jit"] and not read_map(made["perf"]):
            found.remove("perf")
        assert (found, done.err) == ([backend] if backend else [], ""), (options, variables)


@pytest.mark.parametrize("value", [None, "", "0"])
def test_when_disabled_start_up_imports_only_our_small_modules(lab, python, version, value):
    plain = lab.run(python_without_wheel(version), PROGRAMS / "state.py").result
    state = lab.run(python, PROGRAMS / "state.py", env={PERF: value}).result
    assert (state["loaded"], state["active"]) == (False, False)
    added = set(state["modules"]) - set(plain["modules"]) - FOR_READING_PTH_FILES
    assert all("perftramp" in it for it in added) if value else added == {"_perftramp_boot"}


@pytest.mark.parametrize("check", ["sys_functions", "package", "overlapping_blocks"])
def test_the_api_enables_and_disables_function_names(lab, python, check):
    done = lab.run(python, API, check)
    names = qualnames(names_in_output(lab, MAP, done.pid))
    assert "while_on" in names and "while_off" not in names and done.err == ""
    if check == "package":
        expected = {"active": True, "reason": None, "backend": "perf", "mode": "deep"}
        assert done.result.items() >= {**expected, "map": str(map_path(done.pid))}.items()


def test_a_with_block_restores_the_earlier_back_end(lab, python):
    done = lab.run(python, API, "nested_backends")
    in_map, in_dump = (qualnames(names_in_output(lab, it, done.pid)) for it in [MAP, JITDUMP])
    assert "inside" in in_dump and "inside" not in in_map
    assert "after" in in_map and "after" not in in_dump
    assert done.result["backend"] == "perf"


def test_status_lists_the_files_and_counts_the_names(lab, python, setup):
    done = lab.run(python, PROGRAMS / "status.py", env=setup.env)
    status, names = done.result, names_of_trampolines(lab, setup, done.pid)
    files = [*status["images"], *filter(None, [status["dump"]])]
    assert sorted(files) == sorted(map(str, lab.files.iterdir()))
    assert qualnames(names).index("called") < status["names"] <= len(names)
    assert (status["backend"], status["problems"]) == (setup.backend, [])


def test_an_explicit_activation_raises_and_prints_nothing(lab, python):
    assert lab.run(python, API, "explicit_failure").err == ""


def test_without_an_image_the_map_names_anonymous_memory(lab, perf):
    python, env = python_with_wheel("frame-pointers"), {"PERFTRAMP_DIR": lab.folder / "missing"}
    done = perf.record(FRAME_POINTERS, python, PROGRAMS / "threads.py", env=env)
    assert_nearly_all([it.chain[-1:] for it in perf.busy_samples()], ["leaf"])
    (warning,) = done.warnings
    assert "missing" in warning and "PERFTRAMP_DIR" in warning and "only the perf map" in warning
