"""Calls the functions that the arguments name, in the library that the first argument names."""

import ctypes
import sys


def caller(name):
    getattr(library, name)()


library = ctypes.CDLL(sys.argv[1])
for name in sys.argv[2:]:
    caller(name)
