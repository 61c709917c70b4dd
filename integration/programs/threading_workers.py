"""A server whose workers start threads as fast as they can, once it has read a line.

Then one more process runs short threads. It prints its id, and the CPU time of their work.
"""

import _thread
import json
import os
import sys
import time

WORKERS = 4
durations = []


def in_child(function):
    if os.fork() == 0:
        function()
        os._exit(0)


def run_in_thread(function):
    def run():
        function()
        done.release()

    done = _thread.allocate_lock()
    done.acquire()
    _thread.start_new_thread(run, ())
    done.acquire()


def no_work():
    pass


def serve():
    os.close(to_workers)
    os.read(start_signal, 1)
    end = time.monotonic() + 4
    while time.monotonic() < end:
        run_in_thread(no_work)


def short_work():
    while time.thread_time() < 0.0004:
        sum(range(1000))
    durations.append(time.thread_time())


def measure():
    for _ in range(1000):
        run_in_thread(short_work)
    print(json.dumps([os.getpid(), sum(durations)]), flush=True)


start_signal, to_workers = os.pipe()
for _ in range(WORKERS):
    in_child(serve)
print("ready", flush=True)
sys.stdin.readline()
os.close(to_workers)
for _ in range(WORKERS):
    os.wait()
in_child(measure)
os.wait()
