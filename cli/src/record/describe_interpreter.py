"""Prints, as JSON, the facts that decide how `perftramp record` records this interpreter."""

import sys

# This is run with -c, so modules in the current folder could shadow the import below.
if sys.path[:1] == [""]:
    del sys.path[0]

import json  # noqa: E402

facts = {
    "version": sys.version_info[:3],
    "is_free_threaded": "t" in getattr(sys, "abiflags", ""),
}
sys.stdout.write("\n" + json.dumps(facts) + "\n")
