"""Copies the first page of the library that reserves the trampolines' addresses to a file."""

import ctypes

with open("/proc/self/maps") as maps:
    start = next(int(line.split("-")[0], 16) for line in maps if "/memfd:perftramp " in line)
with open("placeholder.so", "wb") as file:
    file.write(ctypes.string_at(start, 4096))
