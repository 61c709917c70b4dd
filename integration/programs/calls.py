"""Makes argv[1] rounds of 10,000 calls from one place, spread over argv[2] distinct functions."""

import sys

rounds, distinct = map(int, sys.argv[1:])
names = {}
exec("".join(f"def f{number}(): pass\n" for number in range(distinct)), names)
callees = [names[f"f{number % distinct}"] for number in range(10000)]


def caller():
    for callee in callees:
        callee()


for _ in range(rounds):
    caller()
