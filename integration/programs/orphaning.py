"""After a line of input, starts a worker through a shell that exits at once.

The worker prints its process id, and computes until it is killed.
"""

import os
import subprocess
import sys


def in_orphan():
    return sum(range(20000))


if sys.argv[1:]:
    print(os.getpid(), flush=True)
    while True:
        in_orphan()
print("ready", flush=True)
input()
subprocess.run(["sh", "-c", '"$@" &', "sh", sys.executable, __file__, "worker"])
input()
