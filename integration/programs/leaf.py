"""The busy function at the end of the chains that the tests look for."""

import os
import time


def leaf(seconds=0.15):
    """Use CPU time under the thread name "busy-leaf", and make no Python call meanwhile."""
    name = os.open("/proc/thread-self/comm", os.O_WRONLY)
    os.write(name, b"busy-leaf")
    end = time.clock_gettime(time.CLOCK_THREAD_CPUTIME_ID) + seconds
    while time.clock_gettime(time.CLOCK_THREAD_CPUTIME_ID) < end:
        for number in range(5000):
            number * number  # noqa: B018
    os.write(name, b"python")
    os.close(name)
