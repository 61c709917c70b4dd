"""Computes for ever in a sub-interpreter, on the only thread. It needs Python 3.13 or later."""

import _interpreters

LOOP = """
def step(): pass
print("ready", flush=True)
while True: step()
"""
_interpreters.run_string(_interpreters.create(), LOOP)
