"""Show Python functions in Linux perf, as `py::QUALNAME:FILENAME`.

Most programs need no import: set PYTHONPERFSUPPORT=1. To name only part of a run:

    with perftramp.active():
        work()

On Python 3.12 and later these functions forward to the interpreter's own support.
"""

# This is imported at start-up when a switch is on, so it must not import `typing`.
import _thread
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import List, Optional

    from ._types import Status

# If this function is written in C, the interpreter has perf support of its own. Otherwise it is
# missing, or _perftramp_boot has added it.
if not isinstance(getattr(sys, "activate_stack_trampoline", None), type(len)):
    from . import _library as _provider
else:
    from . import _builtin as _provider  # type: ignore[no-redef]

__all__ = ["activate", "active", "deactivate", "is_active", "precompile", "status"]


def activate(
    backend: str = "perf", *, mode: "Optional[str]" = None, lines: "Optional[bool]" = None
) -> None:
    """Name every Python call that starts from now on, in all threads.

    `backend` is "perf" (an image and the perf map) or "perf_jit" (a jitdump). `mode` and `lines`
    default to PERFTRAMP_MODE and PERFTRAMP_LINES. `mode` is "mixed", "deep", "flat", or "auto" for
    the one that suits the `perf record` that started this process, which is also what an unset
    PERFTRAMP_MODE means. It may be called again, with other settings.

    Raises ValueError for a bad setting, OSError if a file or memory cannot be had, and
    RuntimeError for an interpreter that is not supported. Nothing has changed in those cases.
    """
    if not isinstance(backend, str):
        raise TypeError(f"backend must be str, not {type(backend).__name__}")
    if not (mode is None or isinstance(mode, str)):
        raise TypeError(f"mode must be str or None, not {type(mode).__name__}")
    _provider.activate(backend, mode, lines)


def deactivate() -> None:
    """Stop naming calls, and give the interpreter its full speed back. The files stay."""
    _provider.deactivate()


def is_active() -> bool:
    """Return whether new calls are named."""
    return _provider.is_active()


def status() -> "Status":
    """Return a dict of the settings, files and counts, and the reason for whatever is off."""
    return _provider.status()


def precompile(code_or_module: object) -> int:
    """Name code ahead of its first call, so that forked workers inherit the name.

    Takes a code object, a function, a class or a module, with all that is defined inside it,
    or inside a package's imported submodules. Returns the number of code objects named, which is
    0 while names are off.
    """
    from ._collect import code_in

    return _provider.precompile(code_in(code_or_module))


class active:
    """Name the calls made inside a `with` block, then go back to how things were.

    The arguments are those of `activate()`. Names are on or off for the whole process, so where the
    blocks of several threads or tasks overlap, they stay on until the last one ends.
    """

    #: The open blocks, oldest first.
    _open: "List[active]" = []
    #: How things were before the first of them.
    _before: "Status"

    def __init__(
        self, backend: str = "perf", *, mode: "Optional[str]" = None, lines: "Optional[bool]" = None
    ) -> None:
        self._backend, self._mode, self._lines = backend, mode, lines

    def _activate(self) -> None:
        activate(self._backend, mode=self._mode, lines=self._lines)

    def __enter__(self) -> None:
        with _blocks_lock:
            if not active._open:
                active._before = status()
            self._activate()
            active._open.append(self)

    def __exit__(self, *exception: object) -> None:
        with _blocks_lock:
            active._open.remove(self)
            earlier_backend = active._before["backend"]
            if active._open:
                active._open[-1]._activate()
            elif earlier_backend is None:
                deactivate()
            else:
                _provider.restore(earlier_backend, active._before)


def _new_lock() -> None:
    global _blocks_lock
    _blocks_lock = _thread.RLock()


_blocks_lock = _thread.RLock()
if hasattr(os, "register_at_fork"):
    # The thread that holds the lock may not exist in a child.
    os.register_at_fork(after_in_child=_new_lock)
