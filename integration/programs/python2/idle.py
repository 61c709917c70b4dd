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


def want_gil():
    # type: () -> None
    while True:
        time.sleep(0.001)


if sys.argv[1] == "keep-gil":
    threading.Thread(target=want_gil, name="wanting").start()
    os.write(1, b"ready\n")
    Derived().keep_gil()
os.write(1, b"ready\n")
if sys.argv[1] == "thread":
    thread = threading.Thread(target=Waiter().wait, name="the waiter")
    thread.start()
    thread.join()
else:
    Waiter().wait()
