"""For Python 2.7: waits for a line of input, in the way that the argument names, and then calls a
function that has never run. With "keep-gil", it keeps the GIL from another thread for ever."""

import os
import sys
import threading
import time


class Waiter(object):
    def wait(self):
        # type: () -> None
        os.read(0, 1)
        self.afterwards()

    def afterwards(self):
        # type: () -> None
        os.write(1, b"woken\n")


class Base:
    def keep_gil(self):
        # type: () -> None
        sys.setcheckinterval(2**31 - 1)
        while True:
            pass


class Derived(Base):
    pass


def want_gil(is_running):
    # type: (threading.Event) -> None
    is_running.set()
    while True:
        time.sleep(0.001)


if sys.argv[1] == "keep-gil":
    # `start` can return before `threading` has listed the thread with its name.
    is_running = threading.Event()
    threading.Thread(target=want_gil, args=[is_running], name="wanting").start()
    is_running.wait()
    os.write(1, b"ready\n")
    Derived().keep_gil()
os.write(1, b"ready\n")
if sys.argv[1] == "thread":
    thread = threading.Thread(target=Waiter().wait, name="the waiter")
    thread.start()
    thread.join()
else:
    Waiter().wait()
