"""Runs Python code in several threads at once: without a GIL, or in sub-interpreters."""

import random
import sys
import threading
import types

import perftramp
from checks import new_function, run_named

try:
    import _interpreters as interpreters
except ImportError:
    import _xxsubinterpreters as interpreters

BUSY = """
from leaf import leaf
def {name}(): leaf()
{name}()
"""
NEW_FUNCTIONS = """
import os
for number in range(2000):
    exec(f"def f_{number}(): return os.path.join('a', 'b')\\nf_{number}()")
"""
RECURSION = """
import sys
sys.setrecursionlimit(10**6)
def down(levels): return down(levels - 1) + 1 if levels else 0
assert down(100_000) == 100_000
"""


def in_threads(*functions):
    """Run each function in a thread of its own, and raise what any of them has raised."""
    errors, barrier = [], threading.Barrier(len(functions))

    def run(function):
        barrier.wait()
        try:
            function()
        except BaseException as error:
            errors.append(error)

    threads = [threading.Thread(target=run, args=[it]) for it in functions]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]


def run_in(interpreter, source):
    failure = interpreters.run_string(interpreter, source)
    assert failure is None, failure


def in_new_interpreter(source):
    """The new interpreter has a GIL of its own."""
    interpreter = interpreters.create()
    run_in(interpreter, source)
    interpreters.destroy(interpreter)


def busy_interpreters():
    in_threads(*(lambda it=it: in_new_interpreter(BUSY.format(name=it)) for it in ["one", "two"]))


def interpreter_from_before_activation():
    interpreter = interpreters.create()
    perftramp.activate(mode="deep")
    run_in(interpreter, BUSY.format(name="one"))
    perftramp.deactivate()
    run_in(interpreter, "def while_off(): pass\nwhile_off()")
    run_in(interpreter, "import perftramp; perftramp.activate(mode='deep')")
    new_function("in_main")()
    interpreters.destroy(interpreter)


def first_calls_in_interpreters():
    # While CPython creates or destroys an interpreter, it briefly swaps the debug allocator for
    # the default one. That crashes any other interpreter that is running.
    created = [interpreters.create() for _ in range(3)]
    in_threads(*(lambda it=it: run_in(it, NEW_FUNCTIONS) for it in created))
    for interpreter in created:
        interpreters.destroy(interpreter)


def recursion_in_interpreter():
    in_new_interpreter(RECURSION + "def afterwards(): pass\nafterwards()")


def first_calls():
    functions = [new_function(f"f_{it}", body=f"return {it}") for it in range(3000)]

    def call_all():
        assert [function() for function in functions] == list(range(3000))

    in_threads(*[call_all] * 8)
    return sys._is_gil_enabled()


def new_code_in_all_threads():
    """Threads call each code object for the first time at nearly the same moment."""
    shared, is_done = [new_function("made")], threading.Event()

    def replace():
        for _ in range(30000):
            shared[0] = types.FunctionType(shared[0].__code__.replace(), {})
        is_done.set()

    def call():
        while not is_done.is_set():
            shared[0]()

    in_threads(replace, call, call, call)


def switching(seed):
    """One thread changes the settings and collects garbage, while others call old and new code."""
    import gc

    choose, is_done = random.Random(int(seed)).choice, threading.Event()
    steps = [
        perftramp.deactivate,
        gc.collect,
        lambda: perftramp.activate("perf_jit"),
        lambda: perftramp.activate(mode="deep", lines=True),
        *(lambda it=it: perftramp.activate(mode=it) for it in ["mixed", "deep", "flat"]),
    ]

    def switch():
        try:
            for _ in range(300):
                choose(steps)()
        finally:
            is_done.set()

    def numbers(depth):
        yield from numbers(depth - 1) if depth else range(5)

    def work():
        while not is_done.is_set():
            assert sum(numbers(5)) == new_function("made", body="return 10")()

    def start_threads():
        while not is_done.is_set():
            in_threads(lambda: sum(numbers(5)))

    in_threads(switch, work, work, start_threads)
    return perftramp.status()["problems"]


run_named(globals())
