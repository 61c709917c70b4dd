"""Prints the name of each signal that it gets, until its input ends. It answers each line of input.

With the argument "own-group" it first starts a process group, as `timeout` and shells do. With
"log FILE" it writes to that file, and runs on after its input has ended, until it gets SIGTERM.
With "also NUMBER..." it handles those signals as well as the usual ones.
"""

import os
import select
import signal
import sys

from leaf import leaf

# Older versions of Python have no name for SIGSTKFLT.
NAMES = {16: "SIGSTKFLT", **{int(it): it.name for it in signal.Signals}}

arguments = sys.argv[1:]
if arguments == ["own-group"]:
    os.setpgid(0, 0)
has_log = arguments[:1] == ["log"]
output = open(arguments[1], "w") if has_log else sys.stdout

# The interpreter writes one byte here for each delivery, even if it runs the handler only once.
deliveries, wakeup = os.pipe2(os.O_NONBLOCK)
signal.set_wakeup_fd(wakeup)
for name in ["SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2"]:
    signal.signal(getattr(signal, name), lambda *_: None)
if arguments[:1] == ["also"]:
    for word in arguments[1:]:
        signal.signal(int(word), lambda *_: None)
if has_log:
    signal.signal(signal.SIGCONT, lambda *_: None)
leaf(0.05)
print("ready", os.getpid(), file=output, flush=True)

while True:
    readable = select.select([deliveries] if has_log else [deliveries, 0], [], [])[0]
    if deliveries in readable:
        number = os.read(deliveries, 1)[0]
        print(NAMES[number], file=output, flush=True)
        if has_log and number == signal.SIGTERM:
            break
    else:
        line = os.read(0, 100).decode()
        if not line:
            break
        print("read", line.strip(), file=output, flush=True)
