"""The program that test_neighbours.py debugs and measures."""

import sys

import perftramp


def named():
    answer = 42
    return answer  # The breakpoint.


if not perftramp.is_active():
    print("reason:", perftramp.status()["reason"])
    perftramp.activate(sys.argv[1])
named()
print("active:", perftramp.is_active(), flush=True)
