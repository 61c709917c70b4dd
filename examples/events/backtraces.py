"""Prints the mixed Python and C backtrace of each event: perf script -s backtraces.py"""

import os
from typing import Any, Dict

Fields = Dict[str, Any]


def describe(frame: Fields) -> str:
    name = frame.get("sym", {}).get("name") or f"{frame['ip']:#x}"
    if name.startswith("py::"):
        function, _, file = name[len("py::") :].partition(":")
        return f"Python  {function}  ({file})"
    return f"C       {name}  ({os.path.basename(frame.get('dso', '?'))})"


def process_event(event: Fields) -> None:
    """perf calls this for each event that is not a tracepoint."""
    print(f"{event['ev_name']} in thread {event['sample']['tid']}")
    for frame in event["callchain"]:
        print(f"    {describe(frame)}")
    print()


def trace_unhandled(name: str, context: object, fields: Fields, event: Fields) -> None:
    """perf calls this for each tracepoint and probe."""
    process_event(event)
