"""A program to attach to: a thread serves customers until Ctrl-C, while the main one sleeps."""

import itertools
import os
import threading

from shop import serve_customer


def work() -> None:
    for number in itertools.count():
        serve_customer(number)


if __name__ == "__main__":
    worker = threading.Thread(target=work, daemon=True)
    worker.start()
    print(os.getpid(), flush=True)
    worker.join()
