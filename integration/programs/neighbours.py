"""Checks perftramp beside other tools. Each check starts deactivated, and takes the back end."""

import gc
import itertools
import os
import random
import signal
import sys

import perftramp
from checks import new_function, raises, run_named


def assert_both_hooks_see(name):
    import hooks

    # The function is called often enough to qualify for an evaluator copy in flat mode.
    function, before = new_function(name), hooks.count()
    for _ in range(1100):
        function()
    assert hooks.count() == before + 1100 and perftramp.is_active()


def earlier_hook(backend):
    import hooks

    hooks.install()
    perftramp.activate(backend)
    assert_both_hooks_see("named")
    perftramp.deactivate()
    assert hooks.first() == "other"
    new_function("unnamed")()
    hooks.uninstall()
    assert hooks.first() == "default"


def earlier_hook_leaves_first(backend):
    import hooks

    hooks.install()
    perftramp.activate(backend)
    hooks.uninstall()
    new_function("unnamed")()
    assert "another tool" in perftramp.status()["reason"]
    perftramp.activate(backend)
    before = hooks.count()
    new_function("named")()
    perftramp.deactivate()
    assert (hooks.first(), hooks.count()) == ("default", before)


def later_hook(backend):
    import hooks

    perftramp.activate(backend)
    hooks.install()
    perftramp.activate(backend)
    assert_both_hooks_see("named")
    hooks.uninstall()
    assert hooks.first() == "perftramp" and perftramp.is_active()
    perftramp.deactivate()
    new_function("unnamed")()
    assert hooks.first() == "default"


def later_hook_leaves_last(backend):
    import hooks

    perftramp.activate(backend)
    hooks.install()
    perftramp.deactivate()
    assert hooks.first() == "other"
    new_function("unnamed")()
    perftramp.activate(backend)
    assert_both_hooks_see("named")
    perftramp.deactivate()
    hooks.uninstall()
    new_function("unnamed")()
    assert hooks.first() == "default"


def later_hook_passes_only_some_frames_on(backend):
    import hooks

    perftramp.activate(backend)
    hooks.install()
    hooks.pass_on(False)
    new_function("unnamed")()
    assert not perftramp.is_active()
    perftramp.activate(backend)
    hooks.pass_on(True)
    assert_both_hooks_see("named")
    perftramp.deactivate()
    assert hooks.first() == "other"
    new_function("unnamed")()
    hooks.uninstall()
    new_function("unnamed")()
    assert hooks.first() == "default"


def debugger_callback():
    """A function that compiles and runs new code each time, as a debugger's hook does."""
    numbers = itertools.count()
    return lambda: new_function(f"in_debugger_{next(numbers) % 50}")()


def mode_changes_behind_a_debugger(backend):
    import hooks

    perftramp.activate(backend, mode="mixed")
    hooks.install()
    hooks.set_callback(debugger_callback())
    perftramp.activate(mode="deep")
    perftramp.activate(backend)
    new_function("named")()


def exception_inside_is_active(backend):
    """Behind another hook, is_active() evaluates a frame, in which a signal handler can run."""
    import hooks

    def interrupt():
        if sys._getframe(1).f_code.co_name == "is_active":
            if "_library" in sys._getframe(1).f_code.co_filename and next(calls) == 1:
                os.kill(os.getpid(), signal.SIGUSR1)

    calls = itertools.count()
    signal.signal(signal.SIGUSR1, lambda *_: sys.exit("from the handler"))
    perftramp.activate(backend)
    hooks.install()
    hooks.set_callback(interrupt)
    with raises(SystemExit, "from the handler"):
        perftramp.is_active()
        for _ in range(10):
            new_function("waiting")()
    new_function("named")()


def trial_frame_at_the_recursion_limit(backend):
    """The frame that is_active() evaluates can fail, and that is not the program's exception."""
    import hooks
    from perftramp import _native

    def ask_from(depth):
        # The answer is stored by C code, before the interpreter can raise anything.
        answer = itertools.islice(iter(_native.is_active, None), 1)
        return ask_from(depth - 1) if depth else answers.extend(answer)

    answers = []
    perftramp.activate(backend)
    hooks.install()
    hooks.set_callback(lambda: (lambda: None)())
    for depth in range(sys.getrecursionlimit()):
        count = len(answers)
        try:
            ask_from(depth)
            for _ in range(10):
                pass
        except RecursionError:
            assert len(answers) == count, "the error came after the call had returned"
    assert answers
    new_function("named")()


def random_changes(seed):
    """perftramp and two other tools install and remove their hooks in any order, at any depth."""
    import hooks

    rng, installed = random.Random(int(seed)), []

    def toggle(tool):
        if tool in installed:
            # A tool that is removed from under a later one takes that one's hook out too.
            del installed[installed.index(tool) :]
            hooks.uninstall(tool)
        else:
            installed.append(tool)
            hooks.install(tool)

    def activate():
        mode = rng.choice(["mixed", "deep", "flat"])
        backend = rng.choice(["perf", "perf_jit"]) if mode == "mixed" else "perf"
        perftramp.activate(backend, mode=mode, lines=mode == "deep" and rng.random() < 0.5)
        status = perftramp.status()
        assert (status["active"], status["mode"]) == (True, mode), status
        new_function(f"after_activation_{next(numbers)}")()
        assert perftramp.status()["names"] > status["names"]

    def descend(steps):
        rng.choice(actions)()
        assert new_function("double", body="return sum(2 for _ in range(21))")() == 42
        return descend(steps - 1) if steps else None

    numbers = itertools.count()
    actions = [
        *[activate] * 3,
        *[lambda: toggle(rng.randrange(2))] * 3,
        perftramp.deactivate,
        lambda: hooks.pass_on(rng.random() < 0.7),
        lambda: hooks.set_callback(rng.choice([None, debugger_callback()])),
    ]
    for _ in range(60):
        descend(rng.randrange(10))
    return next(numbers)


def co_extra(backend):
    import hooks

    index = hooks.request_index()
    perftramp.activate(backend)
    names = {}
    exec("class Class:\n def before(): pass\n def after(): pass\n def never(): pass", names)
    before, after, never = (getattr(names["Class"], it) for it in ["before", "after", "never"])
    hooks.set_extra(before.__code__, index, "theirs")
    for _ in range(2):
        before(), after(), never()
    assert hooks.get_extra(after.__code__, index) is None
    hooks.set_extra(after.__code__, index, "theirs")
    after()
    assert [hooks.get_extra(it.__code__, index) for it in (before, after)] == ["theirs"] * 2
    del names, before, after, never
    gc.collect()


def no_index_left(backend):
    import hooks

    while hooks.request_index() >= 0:
        pass
    perftramp.activate(backend)
    new_function("named")()


IN_SUB_INTERPRETER = """
import os, sys, perftramp
if sys.version_info >= (3, 12):
    assert perftramp.is_active()
else:
    assert not perftramp.is_active()
    try:
        perftramp.activate()
        raise AssertionError
    except RuntimeError as error:
        assert "main interpreter" in str(error)
    perftramp.deactivate()
    def unnamed(): pass
    unnamed()
# On 3.11 and 3.12 this code object is the main interpreter's too.
if sys.version_info < (3, 13):
    import hooks
    code, index = os.path.join.__code__, hooks.request_index()
    assert hooks.get_extra(code, index) is None
    hooks.set_extra(code, index, None)
"""


def sub_interpreter(backend):
    import hooks

    perftramp.activate(backend)
    os.path.join("a", "b")
    assert hooks.in_sub_interpreter(IN_SUB_INTERPRETER)
    assert os.path.join("a", "b") == "a/b" and perftramp.is_active()
    new_function("named")()


def profilers(backend):
    import cProfile

    perftramp.activate(backend)
    profile = cProfile.Profile()
    profile.runcall(new_function("named"))
    assert [it.callcount for it in profile.getstats() if "named" in str(it.code)] == [1]


def deactivated_deep_in_the_stack(backend):
    def descend(depth):
        if depth:
            return descend(depth - 1) + 1
        new_function("named")()
        perftramp.deactivate()
        gc.collect()
        return 0

    perftramp.activate(backend)
    assert descend(50) == 50
    new_function("unnamed")()


def toggled_under_threads(backend):
    import threading

    def fibonacci(number):
        return number if number < 2 else fibonacci(number - 1) + fibonacci(number - 2)

    def work():
        while not done:
            results.add(new_function("work", body="return f(8)", f=fibonacci)())

    done, results = False, set()
    sys.setswitchinterval(1e-5)
    threads = [threading.Thread(target=work) for _ in range(3)]
    for thread in threads:
        thread.start()
    for number in range(150):
        perftramp.activate(backend, mode="mixed" if number % 3 == 0 else None)
        if number % 2:
            perftramp.deactivate()
    done = True
    for thread in threads:
        thread.join()
    assert results == {21}
    new_function("unnamed")()
    perftramp.activate(backend)
    new_function("named")()


def pending_exception(backend):
    def named():
        try:
            yield
        except KeyError as error:
            yield error

    generator, error = named(), KeyError("mine")
    next(generator)
    perftramp.activate(backend)
    assert generator.throw(error) is error and error.__context__ is None


def errno_kept(backend):
    import hooks

    perftramp.activate(backend)
    named = new_function("named")
    # Finding that its descriptor is gone sets errno in the library.
    os.closerange(3, 1 << 15)
    assert hooks.errno_after(named) == 77


run_named(globals())
