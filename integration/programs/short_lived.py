"""Starts, works for a moment and shuts down, with some time spent in each step of shutting down."""

import atexit
import os
import sys
import threading
import time


def step(line, write=os.write, sleep=time.sleep):
    sum(range(100000))
    sleep(0.012)
    write(1, line)


class Finalised:
    def __del__(self, step=step):
        step(b"finaliser\n")


if "threaded" in sys.argv:
    threading.Thread(target=threading.Event().wait, daemon=True).start()
sys.finalised = Finalised()
atexit.register(step, b"at exit\n")
step(b"work\n")
