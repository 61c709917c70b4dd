"""Calls functions of every kind of nesting. With "late", it activates after defining them."""

import functools
import gc
import sys
import types


def decorator(function):
    @functools.wraps(function)
    def wrapper(*arguments):
        return function(*arguments)

    return wrapper


class Outer:
    """A docstring."""

    class Inner:
        def method(self):
            return [[row for row in "a"] for _ in "a"]

    @property
    def value(self):
        return (lambda: (lambda: 1)())()

    @staticmethod
    @decorator
    def decorated():
        pass

    @types.coroutine
    def replaced(self):
        yield

    async def größe(self):
        pass


def factory():
    global made_global

    def made_global():
        pass

    class Local:
        def method(self):
            return sum(item for item in ())

    return Local


# Enough constants to need EXTENDED_ARG.
exec("class Big:\n" + "".join(f"    def m{number}(self): pass\n" for number in range(200)))


def main():
    if "late" in sys.argv:
        if "frozen" in sys.argv and hasattr(gc, "freeze"):
            gc.freeze()
        sys.activate_stack_trampoline("perf")

    def defined_by_a_running_frame():
        pass

    defined_by_a_running_frame()
    Outer.Inner().method()
    assert Outer().value == 1
    Outer.decorated()
    next(Outer().replaced())
    list(Outer().größe().__await__())
    factory()().method()
    made_global()
    globals()["Big"]().m199()


main()
