"""Runs one function of aarch64/registers.c, and prints its result and how long it took."""

import ctypes
import json
import mmap
import sys
import time

library = ctypes.CDLL(sys.argv[1])
if sys.argv[2] == "spin_until":
    with open(sys.argv[3], "r+b") as file:
        argument = ctypes.byref(ctypes.c_char.from_buffer(mmap.mmap(file.fileno(), 1)))
else:
    argument = int(sys.argv[3])
function = getattr(library, sys.argv[2])
print("ready", flush=True)
start = time.monotonic()
print(json.dumps([function(argument), time.monotonic() - start]))
