"""Runs random call graphs, from the seed argv[1], that call libc's getppid here and there.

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

chance = random.Random(int(sys.argv[1]))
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
    "mark()",
    "pick(fuel)",
    "sorted([fuel], key=pick)",
    "[pick(fuel) for _ in range(1)]",
    "caught(fuel)",
    "raise_at(fuel)",
    "resume(fuel)",
    "Table()[fuel]",
    "Table().call(fuel=fuel)",
    "thrown_into(fuel)",
    "drive(fuel)",
    "closed(fuel)",
    "unhooked(fuel)",
    "restart(fuel)",
    "marked(fuel)",
    "in_thread(fuel)",
    "switch(fuel)",
    "eval(compile('\\n' * fuel + 'pick(fuel)', '<again>', 'eval'))",
]


def mark():
    frame, stack = sys._getframe(), []
    while frame:
        line = frame.f_lineno if stack else frame.f_code.co_firstlineno
        stack.insert(0, [frame.f_code.co_name, frame.f_code.co_filename, line])
        # The interpreter's own chain has no link from here on 3.9 and 3.10.
        frame = frame.f_back or throwers.get(frame)
    with lock:
        stacks.append(stack)
        os.getppid()


def pick(fuel):
    return (chance.choice(functions)(fuel - 1) if fuel > 0 else mark()) or 0


def caught(fuel):
    try:
        pick(fuel)
    except KeyError:
        mark()


def raise_at(fuel):
    if chance.random() < 0.3:
        raise KeyError


class Table:
    def __getitem__(self, fuel):
        return pick(fuel)

    call = functools.partialmethod(__getitem__)


def endless():
    """One generator, resumed from all over."""
    while True:
        caught((yield))


def delegating():
    yield from endless()


def resume(fuel):
    generator = idle.pop() if idle else delegating()
    if generator.gi_frame.f_lasti <= 0:
        next(generator)
    generator.send(fuel)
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


def thrown_into(fuel):
    generator = waiters.pop() if waiters else waiting(2)
    next(generator)
    elsewhere(generator, fuel)
    waiters.append(generator)


def elsewhere(generator, fuel):
    middle = generator.gi_yieldfrom.gi_frame
    throwers.update({middle: generator.gi_frame, generator.gi_frame: sys._getframe()})
    generator.throw(ValueError(fuel))
    del throwers[middle], throwers[generator.gi_frame]


@types.coroutine
def pause():
    yield


async def coroutine(fuel, levels):
    await (coroutine(fuel, levels - 1) if levels else pause())
    caught(fuel)


def drive(fuel):
    running = coroutine(fuel, 1)
    running.send(None)
    with contextlib.suppress(StopIteration):
        running.send(None)


def cleaning_up(fuel):
    try:
        yield
    finally:
        caught(fuel)


def closed(fuel):
    generator = cleaning_up(fuel)
    next(generator)
    generator.close()


def unhooked(fuel):
    """Runs a frame that our hook never sees, as another tool's hook may."""
    if threading.active_count() == 1:
        hooks.pass_on(False)
        hidden(fuel)


def hidden(fuel):
    hooks.pass_on(True)
    caught(fuel)


def restart(fuel):
    """Names go off, or change their kind, and come back in frames that started meanwhile."""
    if threading.active_count() == 1 and chance.random() < 0.3:
        chance.choice(CHANGES)()
        back_on(fuel)


def back_on(fuel):
    perftramp.activate()
    caught(fuel)


def marked(fuel):
    """Another tool has taken this code's co_extra."""
    pick(fuel)


def in_thread(fuel):
    if (
        len(stacks) > 250
        and len(threads) < 6
        and threading.current_thread() is threading.main_thread()
    ):
        threads.append(threading.Thread(target=caught, args=[fuel]))
        threads[-1].start()


def in_greenlet(back, fuel):
    while True:
        caught(fuel)
        back, fuel = back.switch()


def switch(fuel):
    if threading.current_thread() is threading.main_thread():
        other = greenlets.pop(0) if len(greenlets) > 1 else greenlet(in_greenlet)
        other.switch(greenlet.getcurrent(), fuel)
        greenlets.append(other)


def main():
    source = ""
    for number in range(60):
        body = "".join(f"    {chance.choice(STATEMENTS)}\n" for _ in range(chance.randint(1, 3)))
        source += f"def f{number}(fuel):\n{body}"
    exec(compile(source, "<random>", "exec"), globals())
    functions.extend(globals()[f"f{number}"] for number in range(60))
    hooks.set_extra(marked.__code__, hooks.request_index(), None)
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
