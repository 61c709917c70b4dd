"""Runs random call graphs, from the seed argv[1], that call libc's getppid here and there.

It prints getppid's address, waits for a line, and at the end prints the stack at each of those
calls, in order, as the interpreter has it.
"""

import ctypes
import functools
import json
import os
import random
import sys
import threading

from greenlet import greenlet

chance = random.Random(int(sys.argv[1]))
stacks = []
lock = threading.Lock()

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
    "in_thread(fuel)",
    "switch(fuel)",
    "eval(compile('\\n' * fuel + 'pick(fuel)', '<again>', 'eval'))",
]


def mark():
    frame, stack = sys._getframe(), []
    while frame:
        line = frame.f_lineno if stack else frame.f_code.co_firstlineno
        stack.insert(0, [frame.f_code.co_name, frame.f_code.co_filename, line])
        frame = frame.f_back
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
    generator.throw(ValueError(fuel))


def in_thread(fuel):
    if len(threads) < 6 and threading.current_thread() is threading.main_thread():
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
    for number in range(25):
        body = "".join(f"    {chance.choice(STATEMENTS)}\n" for _ in range(chance.randint(1, 3)))
        source += f"def f{number}(fuel):\n{body}"
    exec(compile(source, "<random>", "exec"), globals())
    functions.extend(globals()[f"f{number}"] for number in range(25))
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
