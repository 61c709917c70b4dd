"""The opcode handlers of a tail-calling interpreter count as its evaluator."""

import pytest
from support.command import THROUGH_PERF, Command, warnings
from support.formats import functions, weight_under
from support.machine import PROGRAMS

CHAIN = ["<module>", "Cart.total", "Cart.prices", "outer", "outer.<locals>.inner", "leaf"]


@pytest.fixture
def command(lab):
    return Command(lab, "tail-calls")


def with_handlers(stacks):
    """Return the stacks in which an opcode handler is inside a Python function."""
    return [stack for stack in stacks if "_TAIL_CALL_" in ";".join(stack).partition(".py)")[2]]


@pytest.mark.parametrize("flags", [[], [THROUGH_PERF], [THROUGH_PERF, "--mode=mixed"]], ids=str)
def test_handlers_are_hidden_unless_all_frames_are_asked_for(command, flags):
    program = [command.python, PROGRAMS / "chain.py"]
    done, stacks = command.record(program, *flags)
    assert with_handlers(stacks) == [] and warnings(done) == ""
    assert weight_under(stacks, "outer.<locals>.inner", "leaf") > 15

    _, stacks = command.record(program, "--all-frames", *flags)
    assert with_handlers(stacks)
    _, stacks = command.record(program, "--python-only", *flags)
    assert functions(max(stacks, key=stacks.get)) == CHAIN


def test_handlers_are_hidden_in_the_report_of_a_stock_recording(lab, command):
    perf = ["perf", "record", "-o", "perf.data", "-e", "cpu-clock", "-F", "999"]
    perf += ["--call-graph", "dwarf,16384"]
    lab.run(*perf, command.python, PROGRAMS / "chain.py", env={"PYTHONPERFSUPPORT": "1"})
    command.remove_maps_after_test()
    _, stacks = command.report("perf.data")
    assert with_handlers(stacks) == []
    assert weight_under(stacks, "outer.<locals>.inner", "leaf") > 100


def test_handlers_are_bytecode_in_a_recording_without_names(lab, command):
    perf = ["perf", "record", "-o", "perf.data", "-e", "cpu-clock", "-F", "999"]
    lab.run(*perf, command.python, PROGRAMS / "three_lines.py", "bytecode")
    _, stacks = command.report("perf.data", "--python-only")
    assert stacks[("[bytecode with no Python name]",)] > 0.1 * stacks.total()


def test_callgrind_charges_handlers_to_the_python_function(lab, command):
    code = "def work():\n    for _ in range(1000): pass\nwork()"
    command.run("callgrind", "--", command.python, "-S", "-c", code)
    profile = (lab.folder / "callgrind.out").read_text()
    assert " py::work:" in profile
    assert "_TAIL_CALL_" not in profile
