"""Programs for `perftramp record`. The first argument names one."""

import ctypes
import mmap
import os
import signal
import subprocess
import sys
import threading
import time

from leaf import leaf


def streams():
    leaf()
    sys.stdout.write(sys.stdin.read().upper())
    sys.stderr.write("to stderr\n")
    # The runtime keeps its own files on high descriptors.
    print(sys.argv[2:], sorted(it for it in os.listdir("/proc/self/fd") if int(it) < 100))
    sys.exit(7)


def killed():
    leaf()
    os.kill(os.getpid(), signal.SIGKILL)


def fails_late():
    leaf(1.1)
    sys.exit(3)


def in_thread():
    leaf()


def in_fork():
    leaf()


def in_program():
    leaf(0.06)


def family():
    thread = threading.Thread(target=in_thread)
    thread.start()
    thread.join()
    if os.fork() == 0:
        in_fork()
        os._exit(0)
    os.wait()
    for _ in range(6):
        subprocess.check_call([sys.executable, __file__, "in_program"])


def tidy_up():
    leaf()


def until_stopped():
    """Says when it has been busy, and on a signal works some more."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        leaf()
        print(os.getpid(), flush=True)
        # A signal that arrived just before `signal.pause()` would not end it.
        while True:
            time.sleep(0.05)
    except KeyboardInterrupt:
        tidy_up()
        sys.exit(5)


def on_request():
    print(os.getpid(), flush=True)
    for _ in sys.stdin:
        leaf()
        print("done", flush=True)


def with_worker():
    """The parent only waits."""
    if os.fork() == 0:
        on_request()
    else:
        os.wait()


def forever():
    print(os.getpid(), flush=True)
    while True:
        leaf()


def descend(depth):
    return descend(depth - 1) if depth else leaf(0.3)


def deep():
    descend(300)


def read_links(depth):
    """Keeps busy, far down, in a built-in whose frame holds a buffer of 4 KB."""
    if depth:
        return read_links(depth - 1)
    end = os.times().user + os.times().system + 0.3
    while os.times().user + os.times().system < end:
        for _ in range(1000):
            os.readlink("/proc/self/cwd")


def deep_with_large_frame():
    read_links(300)


def in_kernel():
    with open("/dev/zero", "rb", buffering=0) as zeros:
        buffer = bytearray(1 << 24)
        start = os.times().system
        while os.times().system < start + 0.1:
            zeros.readinto(buffer)
    leaf()


def touch(pages):
    memory = mmap.mmap(-1, pages * mmap.PAGESIZE)
    for page in range(pages):
        memory[page * mmap.PAGESIZE] = 1


def faults():
    touch(500)


def is_perf(pid):
    with open(f"/proc/{pid}/comm") as name:
        return name.read().startswith(("perf\n", "perf_"))


def stall_recorder():
    """Keeps busy while what takes its samples is stopped: its parent, or its parent's perf."""
    parent = os.getppid()
    with open(f"/proc/{parent}/task/{parent}/children") as children:
        recorder = next((int(pid) for pid in children.read().split() if is_perf(pid)), parent)
    cpus = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cpus[:1])
    os.kill(recorder, signal.SIGSTOP)
    leaf(0.5)
    # The kernel reports a loss only with that CPU's next sample, and none will come.
    os.sched_setaffinity(0, cpus[-1:])
    os.kill(recorder, signal.SIGCONT)
    leaf()


def switch_while_recorder_is_stopped():
    """Two processes take turns on one CPU. Prints for how many seconds the recorder was stopped."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:1])
    take_turns(0.6)
    start = time.monotonic()
    os.kill(os.getppid(), signal.SIGSTOP)
    take_turns(0.3)
    os.kill(os.getppid(), signal.SIGCONT)
    print(time.monotonic() - start)
    leaf()


def take_turns(seconds):
    child = os.fork()
    end = time.process_time() + seconds
    while time.process_time() < end:
        os.sched_yield()
    if child == 0:
        os._exit(0)
    os.wait()


def orphan():
    """Ends, and leaves a child that waits for the end of its input."""
    parent = os.getpid()
    if os.fork() == 0:
        if sys.argv[2:] == ["hidden"]:
            ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)  # PR_SET_DUMPABLE: /proc shows its user nothing.
        print(parent, os.getpid(), flush=True)
        sys.stdin.read()


globals()[sys.argv[1]]()
