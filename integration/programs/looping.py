"""Calls `callee` ten times at the start, and again for each line of input."""

import sys


def callee():
    pass


def caller():
    for _ in range(10):
        callee()


def main():
    while True:
        caller()
        print("done", flush=True)
        if not sys.stdin.readline():
            break


main()
