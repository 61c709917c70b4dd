"""What the other tests cannot show on aarch64. scripts/test-aarch64 runs these in its machines."""

import time
from collections import Counter
from pathlib import Path

import pytest
from support.attach import switch, wait_for_sleep
from support.command import WITH_HOOK, Command, perftramp
from support.lab import DEEP, FLAT, FRAME_POINTERS, JITDUMP, MAP, MIXED, NO_IMAGE, Setup
from support.machine import PROGRAMS, ROOT
from support.matrix import VERSIONS
from support.perf import BUSY_THREAD, assert_nearly_all
from support.preload import base_python

CHAIN = PROGRAMS / "chain.py"
EXPECTED = ["<module>", "Cart.total", "Cart.prices", "outer", "outer.<locals>.inner", "leaf"]
REGISTERS = [PROGRAMS / "holding_registers.py", ROOT / "target/registers.so"]
every_version = pytest.mark.parametrize("version", VERSIONS)
FEATURES = Path("/proc/cpuinfo").read_text()
#: Stock perf cannot unwind signed return addresses by DWARF, and Debian's later Pythons sign them.
HAS_SIGNATURES = " paca" in FEATURES
without_signatures = pytest.mark.parametrize("version", ["3.9"] if HAS_SIGNATURES else VERSIONS)
FLAT_FRAME_POINTERS = Setup("flat-fp", settings=FLAT.settings, record=("-g",))


@pytest.fixture
def report(record_property):
    return lambda share: record_property("share", round(share, 3))


def busy_chains(perf):
    """perf does not unwind the samples that `--comms` leaves out, which saves minutes."""
    samples = perf.busy_samples("--comms", BUSY_THREAD)
    perf.lab.pids.update(it.pid for it in samples)
    return [it.chain for it in samples]


@every_version
@pytest.mark.parametrize("setup", [FRAME_POINTERS, NO_IMAGE, FLAT_FRAME_POINTERS])
def test_frame_pointers_give_the_exact_chain(perf, python, setup, report):
    assert perf.record(setup, python, CHAIN).warnings == []
    report(assert_nearly_all(busy_chains(perf), EXPECTED))


@without_signatures
@pytest.mark.parametrize("setup", [MAP, JITDUMP, FLAT])
def test_dwarf_gives_the_exact_chain(perf, python, setup, report):
    # The default folder is the only one where libdw finds jitted code.
    assert perf.record(setup, python, CHAIN, env={"PERFTRAMP_DIR": None}).warnings == []
    report(assert_nearly_all(busy_chains(perf), EXPECTED))


@without_signatures
def test_deep_mode_gives_100_callers_from_a_2_kb_copy(perf, python, report):
    setup = DEEP
    expected = [it[0] for it in perf.record(setup, python, PROGRAMS / "descent.py", 100).result]
    assert len(expected) >= 100
    found = [[name.rpartition(".")[2] for name in it] for it in busy_chains(perf)]
    report(assert_nearly_all(found, [*expected, "leaf"]))


@without_signatures
def test_the_stack_and_the_tree_together_give_100_callers(perf, python, report):
    expected = [it[0] for it in perf.record(MAP, python, PROGRAMS / "descent.py", 100).result]
    found = [[name.rpartition(".")[2] for name in it] for it in busy_chains(perf)]
    report(assert_nearly_all(found, [*expected, "leaf"]))


@every_version
def test_plain_perf_record_names_the_running_function(perf, python, report):
    assert perf.record(Setup("plain", record=()), python, CHAIN).warnings == []
    lines = [it.split() for it in perf.read("script", "-F", "comm,ip,sym").splitlines()]
    symbols = Counter(it[2].split(":/")[0] for it in lines if it[0] == BUSY_THREAD)
    # Time in the C functions that the evaluator calls has no Python name in flat mode.
    in_evaluator = sum(n for it, n in symbols.items() if it.startswith(("py::", "_PyEval_EvalF")))
    report(symbols["py::leaf"] / in_evaluator)
    assert in_evaluator > 30 and symbols["py::leaf"] >= 0.9 * in_evaluator, symbols


def test_run_names_an_interpreter_without_the_package(perf, version, report):
    command = [perftramp(), "run", "--", base_python(version), CHAIN]
    perf.record(FRAME_POINTERS, *command, env={MAP.variable: None})
    report(assert_nearly_all(busy_chains(perf), EXPECTED))


def share_with_chain(stacks):
    chains = [[it.split(" (")[0] for it in stack if ".py" in it] for stack in stacks.elements()]
    return assert_nearly_all([it for it in chains if "leaf" in it], EXPECTED)


@every_version
@pytest.mark.parametrize("flags", [[], [WITH_HOOK]], ids=str)
def test_record_gives_the_exact_chain(lab, python, flags, report):
    _, stacks = Command(lab).record([python, CHAIN], *flags)
    report(share_with_chain(stacks))


@every_version
@pytest.mark.parametrize("setup", [MAP, MIXED])
def test_report_unwinds_stock_perfs_samples_even_with_signed_return_addresses(
    lab, perf, python, setup, report
):
    perf.record(setup, python, CHAIN)
    _, stacks = Command(lab).report(perf.data)
    report(share_with_chain(stacks))


MAILBOX_ADDRESS = "6a5c0e7f0000-"


def attach_and_detach(lab, process):
    assert "are enabled" in switch(lab, "attach", process, "--timeout=60")
    assert "are disabled" in switch(lab, "detach", process, "--timeout=60")


def test_attaching_keeps_the_registers_of_a_running_thread(lab, version):
    (lab.folder / "flag").write_bytes(b"\0")
    process = lab.start(base_python(version), *REGISTERS, "spin_until", "flag")
    process.read_line()
    # The thread takes detours. It serves no request, but from 3.12 on it starts a thread that does.
    said = switch(lab, "attach", process, "--timeout=5", status=None)
    assert ("are enabled" if version.startswith("3.14") else "long native call") in said
    assert MAILBOX_ADDRESS in Path(f"/proc/{process.pid}/maps").read_text()
    with open(lab.folder / "flag", "r+b") as flag:
        flag.write(b"\1")
    assert process.finish().result[0] == 0


def test_attaching_keeps_the_registers_and_the_end_of_a_sleep(lab, version):
    process = lab.start(base_python(version), *REGISTERS, "sleep_for", 15)
    process.read_line()
    wait_for_sleep(process)
    # A sleep that started again would end at least this much too late.
    time.sleep(3)
    attach_and_detach(lab, process)
    changes, seconds = process.finish().result
    assert changes == 0 and 15 <= seconds < 18
