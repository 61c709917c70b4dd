"""The switches that CPython 3.13 reads at start-up, read as it does."""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Optional

# The first that is on wins.
_SWITCHES = [("perf_jit", b"PYTHON_PERF_JIT_SUPPORT"), ("perf", b"PYTHONPERFSUPPORT")]


def _is_on(value: bytes) -> bool:
    """Return whether the whole of `value` is a decimal C int other than zero."""
    number = value.lstrip()
    negative = number.startswith(b"-")
    digits = (number[1:] if number.startswith((b"+", b"-")) else number).lstrip(b"0")
    return digits.isdigit() and len(digits) <= 10 and int(digits) < 2**31 + negative


def requested_backend(use_environment: bool) -> "Optional[str]":
    use_environment = use_environment and not sys.flags.ignore_environment
    for backend, variable in _SWITCHES:
        if backend in sys._xoptions or (use_environment and _is_on(os.environb.get(variable, b""))):
            return backend
    return None


def start() -> None:
    """Switch names on if a switch asks for it. A failure is one line on stderr."""
    if requested_backend(use_environment=True) is None:
        return
    from . import _library

    try:
        _library.load()
    except RuntimeError as error:
        if sys.stderr is not None:
            sys.stderr.write(f"perftramp: {error}. Running on without Python names.\n")
        return
    from . import _native

    backend = requested_backend(_native.environment_is_trusted())
    if backend is not None:
        _native.start(backend, None, -1)
