"""Spends its time in the standard library, in its own bytecode and in another thread."""

import fractions
import sys
import threading
import time


def for_seconds(seconds):
    end = time.clock_gettime(time.CLOCK_THREAD_CPUTIME_ID) + seconds
    while time.clock_gettime(time.CLOCK_THREAD_CPUTIME_ID) < end:
        yield


def add_fractions():
    for _ in for_seconds(0.3):
        total = sum(map(fractions.Fraction, range(500)))
    return total


def count():
    for _ in for_seconds(0.1 * float(sys.argv[1]) if sys.argv[1:] else 0.1):
        [None for _ in range(20000)]


def in_background():
    for _ in for_seconds(0.1):
        sum(range(20000))


def main():
    add_fractions()
    count()
    thread = threading.Thread(target=in_background, name="background")
    thread.start()
    thread.join()


SECRET = "not a line that takes time"
main()
