"""Checks of the `sys` functions and of the `perftramp` package."""

import os
import sys

from checks import new_function, raises, run_named


def sys_functions():
    """Holds for CPython 3.12 and 3.13 too."""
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
    """Holds for CPython 3.12 and 3.13 too."""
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
