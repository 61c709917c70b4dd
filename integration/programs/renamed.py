"""Keeps busy in a function with the name, file name and thread name in the JSON argument."""

import json
import sys
import time


def busy():
    end = time.process_time() + 0.15
    while time.process_time() < end:
        for number in range(5000):
            number * number  # noqa: B018


name, file, thread = json.loads(sys.argv[1])
with open("/proc/self/comm", "wb") as comm:
    comm.write(thread.encode())
# Under the thread's name, as the stacks of the interpreter's exit are.
ballast = [[number] for number in range(300000)]
busy.__code__ = busy.__code__.replace(co_name=name, co_qualname=name, co_filename=file)
busy()
