"""Uses up one resource, and waits for its input to end: at_limit.py descriptors|SPARE_BYTES."""

import resource
import sys

if sys.argv[1] == "descriptors":
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
else:
    with open("/proc/self/statm") as file:
        limit = int(file.read().split()[0]) * resource.getpagesize() + int(sys.argv[1])
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
print("ready", flush=True)
sys.stdin.readline()
