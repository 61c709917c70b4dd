"""Is busy in a large native frame that lies where Python calls have been.

The arguments are the library of large_frame.c, the frame's size, and what becomes of those calls.
"""

import ctypes
import sys
from typing import Callable, Iterator

spin = ctypes.CDLL(sys.argv[1]).spin


def descend(depth: int, at_bottom: Callable[[], object]) -> object:
    return descend(depth - 1, at_bottom) if depth else at_bottom()


def nested(depth: int) -> Iterator[int]:
    yield from nested(depth - 1) if depth else range(2)


def returned() -> object:
    return descend(100, int)


def yielded() -> object:
    generator = nested(100)
    return generator, next(generator)


def switched() -> object:
    from greenlet import getcurrent, greenlet

    other = greenlet(descend)
    return other, other.switch(100, getcurrent().switch)


def native() -> None:
    spin(int(sys.argv[2]), ctypes.c_double(0.3))


def main() -> None:
    _suspended = globals()[sys.argv[3]]()
    native()


descend(50, main)
