"""Uses CPU time in a `__getitem__` whose call site is hot, and so has been specialised."""

import sys

from leaf import leaf


class Early:
    def __getitem__(self, busy):
        if busy:
            leaf()


def make():
    class Late:
        def get(self, busy):
            if busy:
                leaf()

        __getitem__ = get

    return Late()


def look_up(table):
    for number in range(1000):
        table[number == 999]


if sys.argv[1] == "before_activation":
    early = Early()
    for _ in range(100):
        [early[False] for _ in range(100)]
    sys.activate_stack_trampoline(sys.argv[2])
    look_up(early)
else:
    make()
    look_up(make())
