"""Programs whose stacks are hard to get right. The first argument names one."""

import ctypes
import functools
import sys
import threading
import time

from leaf import leaf


def descend(depth, at_bottom):
    return descend(depth - 1, at_bottom) if depth else at_bottom()


def compare(one, other):
    leaf(0.2)
    return 0


def sort_in_c():
    comparison = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)(compare)
    ctypes.CDLL(None).qsort((ctypes.c_int * 2)(), 2, 4, comparison)


def deep_callback():
    descend(300, sort_in_c)


def work(seconds):
    end = time.clock_gettime(time.CLOCK_THREAD_CPUTIME_ID) + seconds
    while time.clock_gettime(time.CLOCK_THREAD_CPUTIME_ID) < end:
        for _ in range(2000):
            pass


@functools.singledispatch
def convert(value):
    raise TypeError


@convert.register(int)
def _(value):
    work(0.05)


@convert.register(str)
def _(value):
    work(0.15)


class Box:
    @property
    def size(self):
        work(0.05)

    @size.setter
    def size(self, value):
        work(0.15)


LAMBDAS = [
    lambda: work(0.05),
    lambda: work(0.15),
]


def namesakes():
    convert(1), convert("one")
    Box().size = Box().size
    [function() for function in LAMBDAS]


def named_threads():
    class Renamed(threading.Thread):
        def run(self):
            vars(self)
            work(0.2)

    threads = [
        threading.Thread(target=work, args=(0.2,), name="größe 名 and a name of some length")
    ]
    threads.append(Renamed(name="with a dict"))
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]


def short_threads():
    for _ in range(1500):
        thread = threading.Thread(target=work, args=(0.0005,))
        thread.start()
        thread.join()
    work(0.25)


def greenlets():
    from greenlet import getcurrent, greenlet

    def in_child():
        main.switch()
        leaf()

    def spawn():
        child = greenlet(in_child, main)
        child.switch()
        return child

    main = getcurrent()
    descend(5, spawn).switch()


class Service:
    def serve(self):
        """Makes no Python call once it is ready."""
        print("ready", flush=True)
        while True:
            for _ in range(1000):
                pass


def short_call():
    for _ in range(100):
        pass


def long_call_with_short_calls():
    print("ready", flush=True)
    while True:
        for _ in range(100):
            pass
        short_call()


def digests():
    import hashlib

    data, end = bytes(3_000_000), time.process_time() + 0.3
    while time.process_time() < end:
        hashlib.sha512(data)


def one_long_call():
    input()
    descend(2, Service().serve)


def named_then_long_call():
    print("ready", flush=True)
    input()
    print("ready", flush=True)
    one_long_call()


globals()[sys.argv[1]]()
