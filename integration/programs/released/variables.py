"""Calls 200 different functions, each with a loop, and prints perftramp.status()."""

import json

import perftramp

for number in range(200):
    exec(f"def function_{number}():\n    for _ in range(100): pass\nfunction_{number}()")
print(json.dumps(perftramp.status()))
