"""Three lines whose work is 1:3:6. It prints the share of the CPU time that each has really used.

The argument says what the lines do: run bytecode, call a built-in, or make one long call each.
"""

import json
import sys
from time import CLOCK_THREAD_CPUTIME_ID as CLOCK
from time import clock_gettime


# fmt: off
def bytecode(size, x=0):
    start = clock_gettime(CLOCK)
    for i in range(size): x = i * i % 7 + x % 3  # noqa: E701
    first = clock_gettime(CLOCK)
    for i in range(3 * size): x = i * i % 7 + x % 3  # noqa: E701
    second = clock_gettime(CLOCK)
    for i in range(6 * size): x = i * i % 7 + x % 3  # noqa: E701
    return first - start, second - first, clock_gettime(CLOCK) - second
# fmt: on


def calls(size):
    start = clock_gettime(CLOCK)
    sum(range(size))
    first = clock_gettime(CLOCK)
    sum(range(3 * size))
    second = clock_gettime(CLOCK)
    sum(range(6 * size))
    return first - start, second - first, clock_gettime(CLOCK) - second


def main(kind):
    function = bytecode if kind == "bytecode" else calls
    size, times = {"bytecode": 40_000, "calls": 200_000, "long calls": 4_000_000}[kind], [0, 0, 0]
    while sum(times) < 0.6:
        times = [sum(pair) for pair in zip(times, function(size))]
    lines = [function.__code__.co_firstlineno + distance for distance in (2, 4, 6)]
    print(json.dumps({line: 100 * time / sum(times) for line, time in zip(lines, times)}))


if sys.argv[2:] == ["in a thread"]:
    import threading

    threading.Thread(target=main, args=sys.argv[1:2]).start()
else:
    main(sys.argv[1])
