"""Calls a busy `leaf` through a method. It imports only built-in modules, so needs no sys.path."""

import os


def leaf():
    name = os.open("/proc/thread-self/comm", os.O_WRONLY)
    os.write(name, b"busy-leaf")
    end = os.times().user + 0.12
    while os.times().user < end:
        for number in range(20000):
            number * number  # noqa: B018
    os.write(name, b"python")


class Tool:
    def apply(self):
        leaf()


Tool().apply()
