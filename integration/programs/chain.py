"""Calls the busy `leaf` through a method, a nested function, a generator and a C function."""

from leaf import leaf


class Cart:
    def total(self):
        return sum(self.prices())

    def prices(self):
        yield outer()


def outer():
    def inner(_):
        leaf()
        return 1

    return max([1], key=inner)


Cart().total()
