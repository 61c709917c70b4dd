"""Under callgrind, counts one step of a workload in each of several states.

    metered.py WORKLOAD WARM-UP-STEPS STATE...

Each state has a forked child, so all start from the same heap and the same specialised bytecode.
"""

import gc
import os
import sys
from typing import Callable

import meter
import perftramp
import workloads

#: Enough for 3.11 and later to specialise what a step runs only once.
STEPS_TO_SPECIALISE = 20


def enter(state: str, step: Callable[[], object]) -> None:
    if state == "hook":
        meter.set_hook()
    elif state == "builtin":
        os.environ["PERFTRAMP_BUILTIN"] = "1"
        perftramp.activate()
    elif state == "lines":
        perftramp.activate(mode="deep", lines=True)
    elif state == "deactivated":
        perftramp.activate(mode="mixed")
        step()
        perftramp.deactivate()
    elif state != "off":
        perftramp.activate(mode=state)
        assert perftramp.status()["mode"] == state


def count(state: str, step: Callable[[], object], warm_up: int) -> None:
    enter(state, step)
    # There is one call site, because with line numbers a second would make every call path new.
    for _ in range(warm_up + 1):
        meter.zero()
        step()
    meter.dump(state.encode())


def main(workload: str, warm_up: str, *states: str) -> None:
    step = workloads.make(workload)
    # A collection would fall inside one state's step and outside another's.
    gc.disable()
    if int(warm_up) and sys.version_info >= (3, 11):
        for _ in range(STEPS_TO_SPECIALISE):
            step()
    meter.instrument()
    # The children inherit valgrind's translations.
    if int(warm_up):
        step()
    for state in states:
        if os.fork() == 0:
            count(state, step, int(warm_up))
            os._exit(0)
        assert os.wait()[1] == 0


main(*sys.argv[1:])
