"""Starts a thread for each request, in bursts. The arguments are a burst's size and their number.

It prints the seconds that all requests have taken, by their own clocks.
"""

import sys
import threading
import time

durations = []


def request():
    start = time.perf_counter()
    time.sleep(0.01)
    durations.append(time.perf_counter() - start)


size, bursts = map(int, sys.argv[1:])
for _ in range(bursts):
    threads = [threading.Thread(target=request) for _ in range(size)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
print(sum(durations))
