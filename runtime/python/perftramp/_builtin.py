"""The API on Python 3.12 and later: the interpreter's own support."""

import os
import sys

from ._startup import requested_backend
from ._status import bare_status

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType
    from typing import List, Optional

    from ._types import Status

assert sys.version_info >= (3, 12)

# The interpreter does not say which back end is on, so this is the last that we know of.
_backend = (requested_backend(True) if sys.version_info >= (3, 13) else None) or "perf"


def activate(backend: str, mode: "Optional[str]", lines: "Optional[bool]") -> None:
    global _backend
    if lines or (mode is not None and mode.strip().lower() not in ("auto", "mixed")):
        raise ValueError(
            "Python 3.12 and later use their own support, which has only the mixed mode and no "
            "lines; leave out `mode` and `lines`"
        )
    # 3.13 can start with "perf_jit", but its early releases cannot switch to it.
    if not (backend == _backend == "perf_jit" and is_active()):
        sys.activate_stack_trampoline(backend)
    _backend = backend


def restore(backend: str, earlier: "Status") -> None:
    activate(backend, None, None)


def deactivate() -> None:
    sys.deactivate_stack_trampoline()


def is_active() -> bool:
    return sys.is_stack_trampoline_active()


def status() -> "Status":
    result = bare_status(None if is_active() else "not activated")
    if result["active"]:
        result["backend"], result["mode"] = _backend, "mixed"
        result["mode_reason"] = "Python 3.12 and later use their own support, which has one mode"
        if _backend == "perf":
            result["map"] = f"/tmp/perf-{os.getpid()}.map"
        else:
            result["dump"] = f"/tmp/jit-{os.getpid()}.dump"
    return result


def precompile(codes: "List[CodeType]") -> int:
    if sys.version_info < (3, 13) or not is_active():
        return 0
    import ctypes

    compile_code = ctypes.pythonapi.PyUnstable_PerfTrampoline_CompileCode
    return sum(compile_code(ctypes.py_object(code)) == 0 for code in codes)
