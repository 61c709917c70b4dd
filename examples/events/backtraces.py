"""Prints the mixed Python and C backtrace of each event: perf script -s backtraces.py"""

import os
import signal
from typing import Any, Dict

Fields = Dict[str, Any]

# Let perf exit quietly when `head` or `less` closes the pipe.
signal.signal(signal.SIGPIPE, signal.SIG_DFL)


def describe(frame: Fields) -> str:
    name = frame.get("sym", {}).get("name") or f"{frame['ip']:#x}"
    if name.startswith("py::"):
        function, _, file = name[len("py::") :].partition(":")
        return f"Python  {function}  ({file})"
    return f"C       {name}  ({os.path.basename(frame.get('dso', '?'))})"


def process_event(event: Fields) -> None:
    """perf calls this for each event that is not a tracepoint."""
    frames = [f"    {describe(frame)}" for frame in event["callchain"]]
    # Skip the events that perftramp causes by writing each function's name at its first call.
    if not any("perftramp::" in frame for frame in frames):
        print(f"{event['ev_name']} in thread {event['sample']['tid']}", *frames, "", sep="\n")


def trace_unhandled(name: str, context: object, fields: Fields, event: Fields) -> None:
    """perf calls this for each tracepoint and probe."""
    process_event(event)
