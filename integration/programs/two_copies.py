"""Queries and deactivates perftramp after another copy of the library has activated it."""

import json
import sys


def first():
    pass


def second():
    pass


sys.stdin.readline()
first()
seen = {"before": sys.is_stack_trampoline_active()}
import perftramp  # noqa: E402

seen["status"] = perftramp.status()
perftramp.deactivate()
second()
seen["after"] = perftramp.is_active()
with open("/proc/self/maps") as maps:
    seen["copies"] = len({line.split()[-1] for line in maps if line.endswith("_native.so\n")})
print(json.dumps(seen))
