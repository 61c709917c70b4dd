"""Does work many calls deep. STACK_TOOLS is the path of the library of stack_tools.c."""

import ctypes
import os
import resource
import socket
import sys
import threading

from checks import run_named
from leaf import leaf

#: This many calls use more than an eighth of an 8 MB stack in every version, and so the extra
#: stack.
DEEP = 4000
SMALL_STACK = 256 << 10

sys.setrecursionlimit(10**6)
tools = ctypes.PyDLL(os.environ["STACK_TOOLS"])
tools.stack_pointer.restype = ctypes.c_size_t


def descend(depth, function):
    return descend(depth - 1, function) if depth > 1 else function()


def in_small_thread(function):
    results = []
    threading.stack_size(SMALL_STACK)
    thread = threading.Thread(target=lambda: results.append(function()))
    thread.start()
    thread.join()
    return results[0]


def has_left_the_stack(depth):
    return abs(tools.stack_pointer() - descend(depth, tools.stack_pointer)) > depth * 700


def memory_in_kilobytes(field):
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith(field))


def work(depth, obstacle=None):
    if obstacle == "greenlet":
        import greenlet  # noqa: F401
    elif obstacle == "memory":
        limit = (memory_in_kilobytes("VmSize") << 10) + (16 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    descend(int(depth), lambda: leaf(0.08))


def work_past_the_extra_stack():
    """The extra stack allows named calls 8 times the thread's stack size. This needs 8.5 times."""

    def measure_and_work():
        upper, lower = descend(200, tools.stack_pointer), descend(1200, tools.stack_pointer)
        bytes_per_call = (upper - lower) / 1000
        work(8.5 * SMALL_STACK / bytes_per_call)

    in_small_thread(measure_and_work)


def work_in_tiny_thread(*libraries):
    """The kernel follows only 127 frames, so the boundary must come after very few calls."""
    for library in libraries:
        ctypes.CDLL(library)
    threading.stack_size(64 << 10)
    threading.Thread(target=descend, args=[20, leaf]).start()


def work_on_another_stack():
    tools.call_on_another_stack(ctypes.CFUNCTYPE(None)(lambda: leaf(0.08)))


def work_beside_a_waiting_thread(*modules):
    def wait():
        arrived.set()
        finished.wait()

    for module in modules:
        __import__(module)
    arrived, finished = threading.Event(), threading.Event()
    threading.stack_size(SMALL_STACK)
    threading.Thread(target=descend, args=[100, wait]).start()
    arrived.wait()
    leaf()
    finished.set()


def switch_greenlets():
    """Imports greenlet deep down, and then switches between greenlets that started at any depth."""

    def count():
        for number in range(100):
            descend(100, lambda: main.switch(number))  # noqa: B023

    def start():
        nonlocal main
        from greenlet import getcurrent, greenlet

        main = getcurrent()
        counters.append(greenlet(count))
        return switch_to_all()

    def switch_to_all():
        return [counter.switch() for counter in counters]

    main, counters = None, []
    assert has_left_the_stack(150)
    return [descend(150, start), start(), descend(150, start), switch_to_all()]


def greenlets_imported_late():
    return in_small_thread(switch_greenlets)


def call_library(path, function):
    """The library is loaded after deep calls have already moved to the extra stack."""
    assert has_left_the_stack(DEEP)
    native = getattr(ctypes.CDLL(path), function)
    return descend(DEEP, lambda: native(0))


def bytes_added_behind_another_hook():
    """The stack that perftramp adds to each call, when it passes frames on to another tool."""
    import hooks
    import perftramp

    def bytes_per_call():
        return (descend(100, tools.stack_pointer) - descend(200, tools.stack_pointer)) / 100

    perftramp.deactivate()
    hooks.install()
    alone = bytes_per_call()
    perftramp.activate()
    return bytes_per_call() - alone


def descend_while_a_library_loads(path):
    ours, theirs = socket.socketpair()
    os.environ["CONSTRUCTOR_SOCKET"] = str(theirs.fileno())
    dlopen = ctypes.CDLL(None).dlopen
    loader = threading.Thread(target=dlopen, args=[path.encode(), os.RTLD_NOW])
    loader.start()
    ours.recv(1)
    has_left = has_left_the_stack(DEEP)
    ours.send(b"x")
    # Returning closes the sockets, so the constructor must have read its byte.
    loader.join()
    return has_left


def descend_after_lowering_the_limit():
    descend(1000, int)
    resource.setrlimit(resource.RLIMIT_STACK, (512 << 10, 512 << 10))
    return descend(DEEP, int)


def descend_after_starting_a_jvm(path):
    """HotSpot puts guard pages into the main thread's stack, at the size that -Xss gives."""

    class Arguments(ctypes.Structure):
        _fields_ = [
            ("version", ctypes.c_int),
            ("count", ctypes.c_int),
            ("options", ctypes.POINTER(ctypes.c_char_p)),
            ("ignores_unknown", ctypes.c_bool),
        ]

    descend(DEEP, int)
    arguments = Arguments(0x10008, 1, (ctypes.c_char_p * 2)(b"-Xss256k", None))
    places = [ctypes.byref(it) for it in (ctypes.c_void_p(), ctypes.c_void_p(), arguments)]
    assert ctypes.CDLL(path).JNI_CreateJavaVM(*places) == 0
    return descend(DEEP, int)


def use_room():
    """Without perftramp, these Python calls take none of the C stack on 3.11."""
    for depth in range(100, 6000, 100):
        in_small_thread(lambda: descend(depth, lambda: tools.use_stack(200 << 10)))  # noqa: B023
    descend(DEEP, lambda: tools.use_stack(7 << 20))
    resource.setrlimit(resource.RLIMIT_STACK, (64 << 20, 64 << 20))
    descend(DEEP, lambda: tools.use_stack(60 << 20))


def overflow():
    in_small_thread(lambda: descend(150, lambda: tools.use_stack(8 << 20)))


def growth():
    """The kilobytes that stay in use after a deep recursion, and that stay mapped after threads."""
    descend(DEEP, int)
    resident = memory_in_kilobytes("VmRSS")
    assert has_left_the_stack(40000)
    resident = memory_in_kilobytes("VmRSS") - resident

    def run_threads(count):
        for _ in range(count):
            assert in_small_thread(lambda: has_left_the_stack(150))
            # `join` returns before the thread has run its destructors.
            while len(os.listdir("/proc/self/task")) > 1:
                os.sched_yield()
        return memory_in_kilobytes("VmSize")

    mapped = run_threads(2)
    return resident, run_threads(50) - mapped


def faults_at_the_boundary():
    """The page faults of a hundred calls from each depth. Newly mapped memory would cause some."""

    def call_often():
        for _ in range(100):
            descend(1, int)

    def count_faults():
        assert has_left_the_stack(150)
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        for depth in range(1, 150):
            descend(depth, call_often)
        return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before

    return in_small_thread(count_faults)


def fork():
    """The child returns from the depth at which it was made, and goes down again."""
    child = descend(DEEP, os.fork)
    if child == 0:
        os._exit(7 if has_left_the_stack(DEEP) else 1)
    return os.WEXITSTATUS(os.waitpid(child, 0)[1])


def exception():
    import unwinders

    assert has_left_the_stack(DEEP)
    unwinders.catch_and_exit(lambda: descend(DEEP, unwinders.throw_now))


def thread_exit():
    import unwinders

    def leave():
        assert has_left_the_stack(DEEP)
        descend(DEEP, unwinders.exit_thread)

    print(unwinders.guarded_thread(leave), flush=True)
    os._exit(0)


def backtraces():
    """How many backtraces, at each instruction of a change of stack and back, end too early."""
    import unwinders

    def cross():
        return has_left_the_stack(6)

    def step_across():
        depth = next(depth for depth in range(1, 150) if descend(depth, cross))
        crossings = []
        lost, _ = descend(depth, lambda: unwinders.step_through(lambda: crossings.append(cross())))
        return crossings, lost

    return in_small_thread(step_across)


def stop():
    assert in_small_thread(lambda: has_left_the_stack(150) and descend(150, os.abort))


run_named(globals())
