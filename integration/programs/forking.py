"""Forks three calls deep, with os.fork or with libc's fork, and uses CPU time in the child.

Meanwhile the parent calls new functions. With "wait", the child prints its id and waits for a line.
"""

import ctypes
import json
import os
import sys

from leaf import leaf

fork = ctypes.PyDLL(None).fork if "libc" in sys.argv else os.fork


def only_in_child():
    if "wait" in sys.argv:
        print(os.getpid(), flush=True)
        sys.stdin.readline()
    leaf()
    if "wait" in sys.argv:
        print("done", flush=True)
        sys.stdin.readline()


def only_in_parent():
    pass


def third():
    child = fork()
    if child == 0:
        only_in_child()
        os._exit(0)
    only_in_parent()
    assert os.waitpid(child, 0)[1] == 0
    print(json.dumps({"parent": os.getpid(), "child": child}))


def second():
    third()


def first():
    second()


first()
