"""Spends 10%, 30% and 60% of its CPU time, in turns, in three functions."""

import sys
import time


def spin(seconds):
    end = time.clock_gettime(time.CLOCK_THREAD_CPUTIME_ID) + seconds
    while time.clock_gettime(time.CLOCK_THREAD_CPUTIME_ID) < end:
        for number in range(500):
            number * number  # noqa: B018


def small(seconds):
    spin(0.1 * seconds)


def medium(seconds):
    spin(0.3 * seconds)


def large(seconds):
    spin(0.6 * seconds)


def main():
    for _ in range(3):
        for function in small, medium, large:
            function(float(sys.argv[1]) / 3)


main()
