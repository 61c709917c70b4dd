"""Uses CPU time at the call depth argv[1], and prints the stack as `traceback` has it. With "late",
perftramp is activated halfway down. With "fork", the second half runs in a child."""

import json
import os
import sys
import traceback

from leaf import leaf

sys.setrecursionlimit(5000)
DEPTH = int(sys.argv[1])


def stack():
    return [[it.name, it.filename, it.lineno] for it in traceback.extract_stack()[:-1]]


def halfway():
    if "late" in sys.argv:
        sys.activate_stack_trampoline("perf")
    if "fork" in sys.argv and os.fork():
        os._exit(os.wait()[1])


def even(depth):
    if depth in (DEPTH // 2, DEPTH // 2 + 1):
        halfway()
    if depth >= DEPTH - 1:
        return print(json.dumps(stack()), leaf() or "")
    if depth % 3:
        return odd(depth + 1)
    return odd(depth + 1)


def odd(depth):
    if depth % 5 == 0:
        return max([depth + 1], key=even)
    return even(depth + 1)


even(2)
