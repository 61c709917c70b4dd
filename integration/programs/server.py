"""Runs until its input ends. For each line, it calls a busy function of that name, defined then."""

import os
import sys

from leaf import leaf


def serve():
    print(os.getpid(), flush=True)
    for name in sys.stdin:
        names = {"leaf": leaf}
        exec(f"def {name.strip()}(): leaf()", names)
        names[name.strip()]()
        print("done", flush=True)


if __name__ == "__main__":
    serve()
