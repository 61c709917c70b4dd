"""Runs random call graphs, from the seed argv[1], that call libc's getppid at random points.

It prints getppid's address, waits for a line, and at the end prints the stack at each of those
calls, in order, as the interpreter has it.
"""

import contextlib
import ctypes
import functools
import json
import os
import random
import sys
import threading
import types

import hooks
import perftramp
from greenlet import greenlet

rng = random.Random(int(sys.argv[1]))
stacks = []
lock = threading.Lock()
#: For the frame of each generator that a throw is passing through, the frame that it came from.
throwers = {}

CHANGES = [
    perftramp.deactivate,
    functools.partial(perftramp.activate, lines=False),
    functools.partial(perftramp.activate, mode="mixed", lines=False),
]
STATEMENTS = [
    "record_stack()",
    "call_any(depth_left)",
    "sorted([depth_left], key=call_any)",
    "[call_any(depth_left) for _ in range(1)]",
    "caught(depth_left)",
    "raise_at(depth_left)",
    "resume(depth_left)",
    "Table()[depth_left]",
    "Table().call(depth_left=depth_left)",
    "thrown_into(depth_left)",
    "drive(depth_left)",
    "closed(depth_left)",
    "unhooked(depth_left)",
    "restart(depth_left)",
    "with_foreign_co_extra(depth_left)",
    "in_thread(depth_left)",
    "switch(depth_left)",
    "eval(compile('\\n' * depth_left + 'call_any(depth_left)', '<again>', 'eval'))",
]


def record_stack():
    frame, stack = sys._getframe(), []
    while frame:
        line = frame.f_lineno if stack else frame.f_code.co_firstlineno
        stack.insert(0, [frame.f_code.co_name, frame.f_code.co_filename, line])
        # On 3.9 and 3.10, a generator that a throw is passing through has no f_back.
        frame = frame.f_back or throwers.get(frame)
    with lock:
        stacks.append(stack)
        os.getppid()


def call_any(depth_left):
    return (rng.choice(functions)(depth_left - 1) if depth_left > 0 else record_stack()) or 0


def caught(depth_left):
    try:
        call_any(depth_left)
    except KeyError:
        record_stack()


def raise_at(depth_left):
    if rng.random() < 0.3:
        raise KeyError


class Table:
    def __getitem__(self, depth_left):
        return call_any(depth_left)

    call = functools.partialmethod(__getitem__)


def endless():
    """A generator that is resumed by many different callers."""
    while True:
        caught((yield))


def delegating():
    yield from endless()


def resume(depth_left):
    generator = idle.pop() if idle else delegating()
    if generator.gi_yieldfrom is None:
        next(generator)
    generator.send(depth_left)
    idle.append(generator)


class Waiter:
    """`throw()` reaches this through generators that are never resumed."""

    def __iter__(self):
        return self

    def __next__(self):
        return None

    def throw(self, error, *_):
        caught(error.args[0])


def waiting(levels):
    yield from waiting(levels - 1) if levels else Waiter()


def thrown_into(depth_left):
    generator = waiters.pop() if waiters else waiting(2)
    next(generator)
    elsewhere(generator, depth_left)
    waiters.append(generator)


def elsewhere(generator, depth_left):
    middle = generator.gi_yieldfrom.gi_frame
    throwers.update({middle: generator.gi_frame, generator.gi_frame: sys._getframe()})
    generator.throw(ValueError(depth_left))
    del throwers[middle], throwers[generator.gi_frame]


@types.coroutine
def pause():
    yield


async def coroutine(depth_left, levels):
    await (coroutine(depth_left, levels - 1) if levels else pause())
    caught(depth_left)


def drive(depth_left):
    running = coroutine(depth_left, 1)
    running.send(None)
    with contextlib.suppress(StopIteration):
        running.send(None)


def cleaning_up(depth_left):
    try:
        yield
    finally:
        caught(depth_left)


def closed(depth_left):
    generator = cleaning_up(depth_left)
    next(generator)
    generator.close()


def unhooked(depth_left):
    """Runs a frame that our hook never sees, as another tool's hook may."""
    if threading.active_count() == 1:
        hooks.pass_on(False)
        hidden(depth_left)


def hidden(depth_left):
    hooks.pass_on(True)
    caught(depth_left)


def restart(depth_left):
    """Deactivates or changes the mode, then activates again from a frame that started meanwhile."""
    if threading.active_count() == 1 and rng.random() < 0.3:
        rng.choice(CHANGES)()
        reactivate(depth_left)


def reactivate(depth_left):
    perftramp.activate()
    caught(depth_left)


def with_foreign_co_extra(depth_left):
    """Another tool has taken this code's co_extra."""
    call_any(depth_left)


def in_thread(depth_left):
    if (
        len(stacks) > 250
        and len(threads) < 6
        and threading.current_thread() is threading.main_thread()
    ):
        threads.append(threading.Thread(target=caught, args=[depth_left]))
        threads[-1].start()


def in_greenlet(back, depth_left):
    while True:
        caught(depth_left)
        back, depth_left = back.switch()


def switch(depth_left):
    if threading.current_thread() is threading.main_thread():
        other = greenlets.pop(0) if len(greenlets) > 1 else greenlet(in_greenlet)
        other.switch(greenlet.getcurrent(), depth_left)
        greenlets.append(other)


def main():
    source = ""
    for number in range(60):
        body = "".join(f"    {rng.choice(STATEMENTS)}\n" for _ in range(rng.randint(1, 3)))
        source += f"def f{number}(depth_left):\n{body}"
    exec(compile(source, "<random>", "exec"), globals())
    functions.extend(globals()[f"f{number}"] for number in range(60))
    hooks.set_extra(with_foreign_co_extra.__code__, hooks.request_index(), None)
    hooks.install()
    sys.setswitchinterval(1e-5)
    print(ctypes.cast(ctypes.CDLL(None).getppid, ctypes.c_void_p).value, flush=True)
    sys.stdin.readline()
    while len(stacks) < 500:
        caught(5)
    for thread in threads:
        thread.join()
    print("done", flush=True)
    sys.stdin.readline()
    print(json.dumps(stacks))


functions, idle, waiters, threads, greenlets = [], [], [], [], []
main()
