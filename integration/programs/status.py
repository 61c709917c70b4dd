"""Calls a function, and prints perftramp.status()."""

import json

import perftramp


def called():
    pass


called()
print(json.dumps(perftramp.status()))
