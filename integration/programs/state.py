"""Prints the modules that start-up has imported, and whether perftramp is loaded and active."""

import sys

modules = sorted(sys.modules)
with open("/proc/self/maps") as maps:
    loaded = "_native.so" in maps.read()
active = sys.is_stack_trampoline_active() if hasattr(sys, "is_stack_trampoline_active") else None

import json  # noqa: E402

print(json.dumps({"modules": modules, "loaded": loaded, "active": active}))
