"""Imported by perftramp.pth at every start of Python 3.6-3.11, so it does as little as it can.

It gives `sys` the three functions of Python 3.12, and looks for a switch. The package is imported
only when one of them is used, and the native library only when names are asked for.
"""

# Not `os`: a reference to it that lasts until exit costs more than all of this module's own work.
import posix
import sys


def activate_stack_trampoline(__backend: str) -> None:
    """Show Python functions in perf, through the back end "perf" or "perf_jit"."""
    import perftramp

    perftramp.activate(__backend)


def deactivate_stack_trampoline() -> None:
    """Stop showing Python functions in perf. Does nothing if they are not shown."""
    import perftramp

    perftramp.deactivate()


def is_stack_trampoline_active() -> bool:
    """Return whether Python functions are shown in perf."""
    import perftramp

    return perftramp.is_active()


vars(sys).update(
    activate_stack_trampoline=activate_stack_trampoline,
    deactivate_stack_trampoline=deactivate_stack_trampoline,
    is_stack_trampoline_active=is_stack_trampoline_active,
)

if (
    sys._xoptions
    or posix.environ.get(b"PYTHONPERFSUPPORT")
    or posix.environ.get(b"PYTHON_PERF_JIT_SUPPORT")
):
    from perftramp import _startup

    _startup.start()
