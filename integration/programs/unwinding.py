"""Native code that unwinds through Python frames."""

import os
import signal
import sys
import threading
import warnings

from checks import new_function, run_named


def outer(function):
    """The loop gives it a copy of the evaluator in flat mode."""
    for _ in range(1):
        result = inner(function)
    return result


def inner(function):
    return function()


def exception():
    import unwinders

    unwinders.catch_and_exit(lambda: outer(unwinders.throw_now))


def thread_exit():
    import unwinders

    print(unwinders.guarded_thread(lambda: outer(unwinders.exit_thread)), flush=True)
    os._exit(0)


def backtrace():
    """Return the distance from the backtrace's last address to the program's entry point."""
    import ctypes

    import unwinders

    getauxval = ctypes.CDLL(None).getauxval
    getauxval.restype = ctypes.c_ulong
    return outer(unwinders.outermost_address) - getauxval(9)


def libunwind_backtrace(library):
    """Like `backtrace`, but with the given libunwind."""
    import ctypes

    getauxval = ctypes.CDLL(None).getauxval
    getauxval.restype = ctypes.c_ulong
    addresses, unw_backtrace = (ctypes.c_ulong * 1000)(), ctypes.CDLL(library).unw_backtrace
    count = outer(lambda: unw_backtrace(addresses, len(addresses)))
    return addresses[count - 1] - getauxval(9)


def every_instruction():
    import unwinders

    def stepped():
        return outer(int)

    stepped()
    return unwinders.step_through(stepped)


def fork_while_throwing():
    """A child must not inherit a lock that the unwinder takes."""
    import unwinders

    warnings.filterwarnings("ignore", "This process .* is multi-threaded")
    unwinders.keep_throwing()
    for _ in range(40):
        child = os.fork()
        if child == 0:
            signal.alarm(20)
            new_function("in_child")()
            unwinders.throw_and_catch()
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0


def daemons():
    """The interpreter ends these with pthread_exit."""

    def spin():
        started.release()
        while True:
            outer(os.sched_yield)

    started = threading.Semaphore(0)
    for _ in range(4):
        threading.Thread(target=spin, daemon=True).start()
        started.acquire()


def stop():
    outer(os.abort)


def wait():
    print("waiting", flush=True)
    outer(sys.stdin.buffer.read)


run_named(globals())
