"""Checks of the `sys` functions and of the `perftramp` package."""

import os
import sys

from checks import new_function, raises, run_named


def sys_functions():
    """These checks also pass with the interpreter's own support."""
    activate = sys.activate_stack_trampoline
    assert sys.is_stack_trampoline_active() is False
    assert sys.deactivate_stack_trampoline() is None
    for call in [
        activate,
        lambda: activate(backend="perf"),
        lambda: activate(b"perf"),
        lambda: activate(None),
        lambda: activate("perf", "perf"),
        lambda: sys.deactivate_stack_trampoline(1),
        lambda: sys.is_stack_trampoline_active(1),
    ]:
        with raises(TypeError):
            call()
    with raises(ValueError, "null"):
        activate("perf\0")
    with raises(ValueError, "backend: Perf"):
        activate("Perf")
    assert sys.is_stack_trampoline_active() is False

    assert activate("perf") is None and activate("perf") is None
    assert sys.is_stack_trampoline_active() is True
    new_function("while_on")()
    assert sys.deactivate_stack_trampoline() is None
    assert sys.is_stack_trampoline_active() is False
    new_function("while_off")()


def package():
    """These checks also pass with the interpreter's own support."""
    import perftramp

    assert not perftramp.is_active() and perftramp.status()["reason"] == "not activated"
    with raises(ValueError):
        perftramp.activate(mode="depe")
    with raises(TypeError, "mode"):
        perftramp.activate(mode=1)
    with raises(KeyError), perftramp.active():
        with perftramp.active():
            assert sys.is_stack_trampoline_active()
        new_function("while_on")()
        status = perftramp.status()
        raise KeyError
    assert not perftramp.is_active()
    new_function("while_off")()
    return status


def nested_backends():
    import perftramp

    perftramp.activate()
    with perftramp.active("perf_jit"):
        new_function("inside")()
    new_function("after")()
    return perftramp.status()


def overlapping_blocks():
    """The `with` blocks end out of order, as those of two threads or tasks may."""
    import perftramp

    first, second = perftramp.active(), perftramp.active()
    first.__enter__(), second.__enter__(), first.__exit__()
    new_function("while_on")()
    second.__exit__()
    new_function("while_off")()


def classes_made_while_off():
    """The code objects of each new class are likely to reuse the addresses of freed ones."""
    import gc

    import perftramp

    for number in range(20):
        names = {}
        exec(f"class Job{number}:\n def run(self): pass", names)
        with perftramp.active():
            names[f"Job{number}"]().run()
        del names
        gc.collect()


def explicit_failure():
    import perftramp

    os.environ["PERFTRAMP_DIR"] = "/no/such/folder"
    with raises(OSError, "PERFTRAMP_DIR"):
        perftramp.activate("perf_jit")
    assert not perftramp.is_active()


def layout():
    from perftramp import _native

    return _native.layout()


run_named(globals())
