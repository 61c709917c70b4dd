"""Python 2.7, which has no frame evaluation hook. perftramp patches its evaluator's entry."""

import re
import sys
from functools import partial
from pathlib import Path

import pytest
from support import regression
from support.attach import named, switch, wait_for_sleep
from support.callgrind import MAX_ADDED, whole_process
from support.command import WITH_HOOK, perftramp
from support.compiler import compiled
from support.dump import state_of, wait_for_threads
from support.files import names_in_output, qualnames
from support.formats import read_folded
from support.install import python_without_wheel
from support.lab import DEEP, FLAT, FRAME_POINTERS, LINES, MAP, SETUPS, Setup, map_path, wait_until
from support.machine import PROGRAMS, run_tool
from support.matrix import PERF_BUILDS, PYTHON_2, by_default
from support.perf import Perf, assert_nearly_all
from support.preload import base_python, compile_c_program

FOLDER = PROGRAMS / "python2"
CHAIN, CASES, IDLE = FOLDER / "chain2.py", FOLDER / "cases.py", FOLDER / "idle.py"
CALLERS = ["<module>", "Cart.total", "Cart.prices", "outer", "outer.<locals>.inner", "leaf"]
EXPECTED = [f"py::{name}:{CHAIN}" for name in CALLERS]

every_build = pytest.mark.parametrize("version", PYTHON_2)
one_build = pytest.mark.parametrize("version", by_default("2.7", among=PYTHON_2))
#: Debian's build has no ctypes here, and the narrow one has it only if libffi's headers are found.
with_ctypes = pytest.mark.parametrize("version", ["2.7", "2.7-conda"])


def line_of(path, text):
    (number,) = [n for n, line in enumerate(path.read_text().splitlines(), 1) if text in line]
    return number


def cpu_seconds(process):
    return int(Path(f"/proc/{process.pid}/schedstat").read_text().split()[0]) / 1e9


@pytest.fixture
def case(lab, python):
    return partial(lab.run, python, CASES)


@one_build
def test_the_offset_table_agrees_with_the_headers(lab, case, version):
    table = case("layout").result
    (lab.folder / "fields.h").write_text("".join(f"FIELD({field})\n" for field in table))
    # Debian's pyconfig.h includes a file of the folder above it.
    root = base_python(version).resolve().parents[1]
    folders = [f"-I{it}" for it in [root / "include/python2.7", root / "include", lab.folder]]
    run_tool(["gcc", *folders, PROGRAMS / "layout.c", "-o", lab.folder / "layout"])
    assert len(table) > 15
    assert dict(zip(table, map(int, run_tool([lab.folder / "layout"]).split()))) == table


@pytest.mark.parametrize("build", by_default("system", among=PERF_BUILDS))
@every_build
def test_samples_of_a_busy_function_have_all_its_callers(
    lab, build, python, setup, record_property
):
    perf = Perf(lab, build)
    # The default folder is the only one where libdw finds jitted code.
    done = perf.record(
        setup, python, CHAIN, env={"PERFTRAMP_DIR": None} if build == "libdw" else {}
    )
    samples = perf.busy_samples()
    lab.pids.update(it.pid for it in samples)
    record_property("share", assert_nearly_all([it.python for it in samples], EXPECTED))
    assert done.warnings == []


@every_build
def test_plain_perf_record_names_the_running_function(lab, perf, python, record_property):
    perf.record(Setup("automatic", record=()), python, CHAIN)
    lines = perf.read("script", "-F", "comm,pid,ip,sym").splitlines()
    busy = [it.split() for it in lines if it.split()[0] == "busy-leaf"]
    lab.pids.update(int(it[1]) for it in busy)
    in_evaluator = [it[3] for it in busy if re.match("py::|PyEval_EvalFrameEx", it[3])]
    record_property("share", assert_nearly_all(in_evaluator, EXPECTED[-1]))


@pytest.mark.parametrize("version", ["2.7-narrow"])
def test_frame_pointers_give_all_the_callers_in_a_narrow_build(lab, perf, python):
    assert lab.run(python, "-c", "import sys; print(sys.maxunicode)").result == 0xFFFF
    perf.record(FRAME_POINTERS, python, CHAIN)
    assert_nearly_all([it.python for it in perf.busy_samples()], EXPECTED)
    for case in "status", "status_after_activating":
        status = perf.record(FRAME_POINTERS, python, CASES, case).result
        assert status["mode"] == "mixed"
        assert status["mode_reason"].endswith("the interpreter has frame pointers")


@one_build
def test_callers_have_the_lines_of_their_calls(perf, python):
    perf.record(LINES, python, CHAIN)
    expected = f"py::Cart.total:{CHAIN}:{line_of(CHAIN, 'sum(self.prices())')}"
    assert_nearly_all([it.python[1:2] for it in perf.busy_samples()], [expected])


@pytest.mark.parametrize("when", ["before", "after"])
@every_build
def test_qualified_names_are_those_of_python_3(lab, case, when):
    """`when` says whether names are enabled before the functions are defined."""

    def defined_in(names):
        return set(qualnames(it for it in names if it.endswith("definitions.py")))

    found = defined_in(names_in_output(lab, MAP, case("qualified_names", when).pid))
    seen, program = [], {}
    code = compile((FOLDER / "definitions.py").read_text(), "definitions.py", "exec")
    exec(code, program) if when == "after" else None
    sys.setprofile(lambda frame, *_: seen.append(frame.f_code))
    exec(code, program) if when == "before" else None
    program["call_all"]()
    sys.setprofile(None)
    assert found == defined_in(f"py::{it.co_qualname}:{it.co_filename}" for it in seen)
    assert {"Old.method.<locals>.<lambda>", "New.decorated", "outside"} <= found


@one_build
def test_names_are_bytes_and_are_escaped(lab, case):
    names = names_in_output(lab, MAP, case("odd_names", env=MAP.env).pid)
    qualified = ["line\\x0afeed\\x3b\\x00", "café \\udcff", "x" * 1024 + "..."]
    assert [it for it in names if "udce9" in it] == [f"py::{it}:/\\udce9té.py" for it in qualified]


@one_build
def test_code_at_a_reused_address_gets_its_own_name(lab, case, setup):
    done = case("reused_addresses", env=setup.env)
    names = qualnames(names_in_output(lab, setup, done.pid))
    assert done.result < 100 and len({it for it in names if "short_lived" in it}) == 300


@pytest.mark.parametrize("setup", by_default(MAP, among=SETUPS))
@one_build
def test_endless_new_code_costs_no_memory(case, setup):
    kilobytes, names = case("endless_code", env=setup.env).result
    assert kilobytes < 500 and names == 0


@with_ctypes
def test_the_patch_comes_and_goes_while_threads_run(case):
    done = case("switch_while_threads_run")
    assert (done.result, done.err) == ([21], "")


@pytest.mark.long
@every_build
def test_a_call_costs_little_when_enabled_and_nothing_afterwards(lab, python, record_property):
    def per_call(*steps):
        few, many = (
            whole_process(lab, {}, python, CASES, "calls", count, *steps)[1].instructions
            for count in [100_000, 200_000]
        )
        return (many - few) / 100_000

    lab.run(python, CASES, "status")
    off = per_call()
    added = {it: round(per_call(it) - off) for it in ["mixed", "deep"]}
    record_property("instructions", {"off": off, **added})
    # The patch adds two jumps and a landing pad, and the table of code objects three instructions.
    assert all(5 <= added[it] <= MAX_ADDED[it] + 6 for it in added), added
    assert round(per_call("mixed", "off") - off) == 0


@pytest.mark.parametrize(
    "code, cause", [("cc", "breakpoint"), ("90", "instructions that perftramp cannot patch, [90, ")]
)
@with_ctypes
def test_an_unknown_entry_is_refused_in_one_line(lab, case, code, cause):
    done = case("changed_entry", code)
    assert cause in done.result and "\n" not in done.result and done.err == ""
    assert not lab.has_written(map_path(done.pid))


@pytest.mark.parametrize("restriction", ["no-write-execute", "no-proc-mem"])
@with_ctypes
def test_the_entry_is_patched_under_either_restriction(lab, case, restriction):
    done = case("restricted", restriction)
    assert (done.result, done.err) == ([], "")
    assert "while_restricted" in qualnames(names_in_output(lab, MAP, done.pid))


@with_ctypes
def test_perf_still_unwinds_a_page_that_was_replaced(lab, perf, python):
    perf.record(
        Setup("off", settings={"PYTHONPERFSUPPORT": "0"}), python, CASES, "busy_without_mem"
    )
    samples = perf.busy_samples()
    lab.pids.update(it.pid for it in samples)
    expected = ["<module>", "busy_without_mem", "busy_without_mem.<locals>.calls_leaf", "leaf"]
    assert_nearly_all([it.chain for it in samples], expected)


@with_ctypes
def test_a_process_that_cannot_change_its_code_is_told_so(case):
    assert "cannot patch" in case("restricted", "no-write-execute", "no-proc-mem").result


@one_build
def test_a_forked_child_has_its_own_files_and_whole_stacks(lab, perf, python, setup):
    child = perf.record(setup, python, CASES, "fork").result
    samples = perf.samples()
    lab.pids.update(it.pid for it in samples)
    busy = [it.chain for it in samples if it.command == "busy-leaf"]
    assert_nearly_all(busy, ["<module>", "fork", "leaf"])
    (parent,) = {it.pid for it in samples} - {child}
    for pid, own in [(parent, "in_parent"), (child, "in_child")]:
        assert {"in_parent", "in_child"} & {*qualnames(names_in_output(lab, setup, pid))} == {own}


@one_build
def test_the_program_behaves_as_without_perftramp(case, setup):
    thrown = case("exceptions", env=setup.settings).result
    assert thrown == ["first", ["exceptions", "never_started"], "second"]
    assert case("closed_descriptors", env=setup.env).result == 0
    assert case("profiler", env=setup.env).result[-1] == "profiled"
    assert case("daemon_threads_at_exit", env=setup.env).warnings == []


@one_build
def test_a_kill_or_a_file_size_limit_leaves_valid_files(lab, case, setup):
    done = case("killed", env=setup.env, status=-9)
    assert "last_words" in qualnames(names_in_output(lab, setup, done.pid))
    done = case("no_room", env=setup.env)
    assert done.result == "finished" and len(done.warnings) == 1
    assert "no_room" in qualnames(names_in_output(lab, setup, done.pid))


@with_ctypes
def test_a_failed_activation_leaves_the_evaluator_unpatched(case):
    message, bytes_written, is_unpatched = case("link_at_jitdump").result
    assert "a link" in message and (bytes_written, is_unpatched) == (0, True)


@pytest.mark.parametrize("setup", [MAP, DEEP, FLAT])
@with_ctypes
def test_unwinding_inside_the_process_reaches_its_start(case, setup):
    assert case("native_backtrace", env=setup.settings).result is True


@pytest.mark.parametrize("setup", [MAP, DEEP])
@one_build
def test_a_small_stack_holds_as_many_calls_as_without_perftramp(lab, python, version, setup):
    def fits(depth, env):
        return lab.run(python, CASES, "recursion", depth, 128, env=env, status=None).status == 0

    most, too_many = 1, 2048
    while too_many - most > 1:
        middle = (most + too_many) // 2
        most, too_many = (middle, too_many) if fits(middle, {}) else (most, middle)
    assert 100 < most < 2047 and fits(most * 98 // 100, setup.env)


@pytest.mark.long
@pytest.mark.parametrize("version", ["2.7"])
def test_a_greenlet_has_its_own_callers(lab, perf, python, version, setup):
    pip = [base_python(version), "-m", "pip", "install", "--only-binary", ":all:"]
    run_tool([*pip, "--target", lab.folder / "packages", "greenlet==1.1.3"])
    perf.record(setup, python, CASES, "greenlets", env={"PYTHONPATH": "packages"})
    samples = perf.busy_samples()
    lab.pids.update(it.pid for it in samples)
    assert_nearly_all([it.chain[-2:] for it in samples], ["greenlets.<locals>.resumed", "leaf"])
    assert not any("descend" in name for it in samples for name in it.chain)


@pytest.mark.parametrize("version", ["2.7-debian"])
def test_a_program_at_a_fixed_low_address_is_patched(lab, perf, version):
    root = base_python(version).parents[1]
    (archive,) = root.glob("lib/python2.7/config-*/libpython2.7.a")
    source = lab.folder / "host.c"
    source.write_text("int Py_Main(); int main(int n, char **words) { return Py_Main(n, words); }")
    host = compile_c_program(lab, source, "-no-pie", "-rdynamic", archive, "-lm", "-lz")
    perf.record(FLAT, perftramp(), "run", "--", host, CHAIN, env={"PYTHONHOME": root})
    samples = perf.busy_samples()
    lab.pids.update(it.pid for it in samples)
    assert_nearly_all([it.python for it in samples], EXPECTED)


@one_build
def test_the_sys_functions_and_the_variables_work(lab, python, case):
    code = "import sys; is_on = sys.is_stack_trampoline_active; seen = [is_on()]"
    code += "; sys.activate_stack_trampoline('perf'); seen.append(is_on())"
    code += "; sys.deactivate_stack_trampoline(); print(seen + [is_on()])"
    assert lab.run(python, "-c", code).out == "[False, True, False]\n"
    assert lab.run(python, "-c", code, env=MAP.env).out == "[True, True, False]\n"
    assert lab.run(python, "-E", "-c", code, env=MAP.env).out == "[False, True, False]\n"
    (warning,) = case("status", env={**MAP.env, "PERFTRAMP_MODE": "depe"}).err.splitlines()
    assert "mixed, deep, flat" in warning


@every_build
def test_run_needs_no_package_and_names_start_up(lab, version):
    done = lab.run(perftramp(), "run", "--", base_python(version), "-E", CHAIN)
    names = names_in_output(lab, MAP, done.pid)
    first = next(name for name in names if not name.endswith(":<perftramp>"))
    assert set(EXPECTED) <= set(names) and first.endswith("/site.py") and done.err == ""


@pytest.mark.parametrize("version", ["2.7"])
def test_sub_interpreters_and_restarts_have_names(lab, version):
    host = compiled(FOLDER / "restarting.c", version, embed=True)
    done = lab.run(perftramp(), "run", "--", host)
    assert {"main_0", "sub_0", "main_1", "sub_1"} <= {*named(lab, done)} and done.err == ""


@every_build
def test_record_gives_stacks_and_the_running_line(command, version):
    _, stacks = command.record([base_python(version), CHAIN], "--lines")
    leaves = []
    for stack, count in stacks.items():
        frames = re.findall(r"([^;]+) \([^;]*chain2\.py:([^;]+)\)", ";".join(stack))
        if frames and frames[-1][0] == "leaf":
            leaves += [frames] * count
    assert_nearly_all([[name for name, _ in it] for it in leaves], CALLERS)
    loop = range(line_of(CHAIN, "while sum("), line_of(CHAIN, "pass") + 1)
    assert_nearly_all([int(it[-1][1]) in loop for it in leaves], True)


@every_build
def test_attach_names_a_busy_process(lab, perf, version):
    process = lab.start(base_python(version), CHAIN, "wait")
    process.read_line()
    assert "are enabled" in switch(lab, "attach", process)
    wait_until(lambda: "leaf" in named(lab, process), "a name")
    with perf.attached(MAP, process.pid):
        start = cpu_seconds(process)
        wait_until(lambda: cpu_seconds(process) > start + 0.2, "some samples")
    assert_nearly_all([it.chain for it in perf.busy_samples()], CALLERS)
    process.write_line()
    assert process.finish().err == ""


@pytest.mark.parametrize("how", ["alone", "thread"])
@every_build
def test_attach_reaches_a_sleeping_process(lab, version, how):
    for verbs, expected in [(["attach"], True), (["attach", "detach"], False)]:
        process = lab.start(base_python(version), IDLE, how)
        process.read_line()
        wait_for_sleep(process)
        for verb in verbs:
            switch(lab, verb, process)
        process.write_line()
        done = process.finish()
        assert (done.out, done.err) == ("woken\n", "")
        assert ("Waiter.afterwards" in named(lab, process)) == expected


@every_build
def test_dump_shows_names_lines_threads_and_the_gil(lab, version):
    process = lab.start(base_python(version), IDLE, "thread")
    process.read_line()

    def is_settled(threads):
        callers = [frame["name"] for frame in threads["MainThread"]["frames"]]
        return state_of(threads, "the waiter") == "waiting: I/O" and "Thread.join" in callers

    threads = wait_for_threads(lab, process.pid, is_settled)
    frame = {"name": "Waiter.wait", "file": str(IDLE), "line": line_of(IDLE, "os.read(0, 1)")}
    assert threads["the waiter"]["frames"][0] == frame
    assert [it["name"] for it in threads["the waiter"]["frames"][1:2]] == ["Thread.run"]
    assert threads["MainThread"]["frames"][-1]["line"] == line_of(IDLE, "thread.join()")
    assert not any(it["holds_gil"] for it in threads.values())

    process = lab.start(base_python(version), IDLE, "keep-gil")
    process.read_line()
    threads = wait_for_threads(
        lab,
        process.pid,
        lambda it: (
            state_of(it, "wanting") == "waiting: GIL"
            and it["MainThread"]["frames"][0]["name"] == "Base.keep_gil"
        ),
    )
    assert threads["MainThread"]["holds_gil"]


@one_build
@pytest.mark.parametrize("flags", [[], [WITH_HOOK]], ids=str)
def test_record_of_a_running_process_has_the_callers_from_before(lab, command, version, flags):
    process = lab.start(base_python(version), CHAIN, "wait")
    process.read_line()
    command.run("record", "-o", command.folded, "-p", process.pid, "-d", "0.6", *flags)
    chains = [
        re.findall(r"([^;]+) \([^;]*chain2\.py", ";".join(stack))
        for stack, count in read_folded(command.folded).items()
        for _ in range(count)
    ]
    assert_nearly_all(chains, CALLERS)
    process.write_line()
    assert process.finish().err == ""


@one_build
def test_wall_time_shows_a_waiting_thread(lab, command, version):
    process = lab.start(base_python(version), IDLE, "thread")
    process.read_line()
    command.run("record", "--wall", "-o", command.folded, "-p", process.pid, "-d", "0.2")
    stacks = [";".join(it) for it in read_folded(command.folded)]
    assert any(re.search(r"Waiter\.wait .*\[waiting: I/O\]$", it) for it in stacks), stacks


@one_build
def test_callgrind_counts_calls(lab, version):
    code = "def f(): pass\ndef g():\n    for _ in range(123): f()\ng()"
    out = lab.folder / "counts.out"
    lab.run(perftramp(), "callgrind", "-o", out, "--", base_python(version), "-S", "-c", code)
    annotated = lab.run("callgrind_annotate", "--tree=calling", "--threshold=100", out).out
    assert re.search(r"> .*py::f:<string> \(123x\)", annotated)


@pytest.mark.long
@pytest.mark.parametrize("version", ["2.7"])
def test_doctor_accepts_it_with_and_without_the_package(lab, python, version):
    for interpreter in [python, base_python(version)]:
        done = lab.run(perftramp(), "doctor", "--python", interpreter)
        assert "is CPython 2.7" in done.out and "FAIL" not in done.out


@pytest.mark.long
@pytest.mark.parametrize("version", ["2.7", "2.7-debian"])
@pytest.mark.parametrize("file", ["test_generators", "test_sys_settrace", "test_threading"])
def test_its_own_tests_pass(python, version, file, setup):
    plain_python = python_without_wheel(version)
    regressed, _, _, output = regression.compare(python, plain_python, version, file, setup.env)
    assert regressed == set(), output[-5000:]
    assert "1 test OK" in output
