"""The busy function at the end of the chains that the tests look for."""

import os
import time


def leaf(seconds=0.15):
    """Use CPU time under the thread name "busy-leaf", and make no Python call meanwhile."""
    items = [None] * 450
    name = os.open("/proc/thread-self/comm", os.O_WRONLY)
    os.write(name, b"busy-leaf")
    now = time.clock_gettime(time.CLOCK_THREAD_CPUTIME_ID)
    end, was_paused = now + seconds, False
    while now < end:
        # perf loses the callers of a sample in the vDSO, or on a `ret` that follows `pop rbp`. So
        # this loop seldom reads the clock, and does no arithmetic, which would call C functions.
        for _ in items:
            for _ in items:
                pass
        before, now = now, time.clock_gettime(time.CLOCK_THREAD_CPUTIME_ID)
        # A pause of a virtual machine counts as CPU time, but gives no samples.
        if now - before > 0.03 and not was_paused:
            end, was_paused = end + now - before, True
    os.write(name, b"python")
    os.close(name)
