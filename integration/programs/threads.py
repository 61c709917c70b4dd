"""Runs two busy threads at once, each with different callers."""

import threading

from leaf import leaf


def left():
    leaf()


def right():
    leaf()


threads = [threading.Thread(target=target) for target in (left, right)]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
