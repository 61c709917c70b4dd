"""For Python 2.7: calls the busy `leaf` through a method, a nested function, a generator and a C
function. With the argument "wait", it does so again and again until its input ends."""

import os
import select
import sys


def leaf(seconds=0.15):
    # type: (float) -> None
    """Use CPU time under the thread name "busy-leaf", and make no Python call meanwhile."""
    items = [None] * 450
    name = os.open("/proc/thread-self/comm", os.O_WRONLY)
    os.write(name, b"busy-leaf")
    end = sum(os.times()[:2]) + seconds
    while sum(os.times()[:2]) < end:
        for _ in items:
            for _ in items:
                pass
    os.write(name, b"python")
    os.close(name)


class Cart:
    def total(self):
        # type: () -> int
        return sum(self.prices())

    def prices(self):
        # type: () -> object
        yield outer()


def outer():
    # type: () -> int
    def inner(_):
        # type: (int) -> int
        leaf()
        return 1

    return max([1], key=inner)


if __name__ == "__main__":
    os.write(1, b"ready\n")
    Cart().total()
    while sys.argv[1:] == ["wait"] and not select.select([0], [], [], 0)[0]:
        Cart().total()
