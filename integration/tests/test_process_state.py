"""The library does not change the process-wide state that belongs to the program."""

import pytest
from support.files import names_in_output, qualnames
from support.machine import PROGRAMS

PROGRAM = PROGRAMS / "process_state.py"


@pytest.mark.parametrize("version", ["3.6", "3.11"])
def test_no_limit_handler_timer_or_folder_is_changed_even_briefly(lab, python, setup):
    done = lab.run(python, PROGRAM, "name_functions", setup.backend, env=setup.settings)
    assert "named_1499" in qualnames(names_in_output(lab, setup, done.pid)) and done.err == ""


@pytest.mark.parametrize("version", ["3.9"])
@pytest.mark.parametrize("limit", [64, 500, 1024])
def test_the_programs_files_keep_their_descriptor_numbers(lab, python, limit):
    before, after = lab.run(python, PROGRAM, "next_descriptors", limit).result
    assert after == before


@pytest.mark.parametrize("version", ["3.9"])
def test_a_warning_does_not_take_a_signal_that_was_pending(lab, python):
    assert lab.run(python, PROGRAM, "pending_signal").result is True
