"""Reads the output of `perftramp dump --json`."""

import json

from .command import perftramp
from .lab import wait_until


def threads_once(lab, pid, is_settled, program=None, **options):
    """Return the threads by name, as soon as they satisfy `is_settled`."""

    def read():
        dump = json.loads(lab.run(program or perftramp(), "dump", pid, "--json", **options).out)
        threads = {thread["name"]: thread for thread in dump["threads"]}
        return is_settled(threads) and threads

    return wait_until(read, "the threads to settle")


def state_of(threads, name):
    """Return None for a thread that has not started yet."""
    return threads.get(name, {}).get("state")
