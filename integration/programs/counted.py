"""Calls one function from threads, from a forked child and from a new interpreter."""

import os
import subprocess
import sys
import threading


def leaf():
    for _ in range(100):
        pass


def before_fork():
    for _ in range(7):
        leaf()


def in_child():
    for _ in range(11):
        leaf()


def in_parent():
    for _ in range(13):
        leaf()


def in_thread():
    for _ in range(500):
        leaf()


def in_new_interpreter():
    sorted(range(17), key=key)


def key(number):
    return number


if sys.argv[1:]:
    in_new_interpreter()
else:
    before_fork()
    if os.fork() == 0:
        in_child()
        os._exit(0)
    in_parent()
    os.wait()
    threads = [threading.Thread(target=in_thread) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    subprocess.run([sys.executable, "-S", __file__, "again"], check=True)
    sys.exit(3)
