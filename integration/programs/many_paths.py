"""Runs along 8,000 call paths, and then uses CPU time on a new path and on an earlier one."""

from leaf import leaf


def known(seconds):
    leaf(seconds)


def new():
    leaf()


def left(depth):
    return depth and left(depth - 1) + right(depth - 1)


def right(depth):
    return depth and left(depth - 1) + right(depth - 1)


known(0)
left(13)
new()
known(0.15)
