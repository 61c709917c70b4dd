"""Programs whose threads work for others, or wait for work. The first argument names one."""

import ctypes
import json
import multiprocessing
import queue
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor


def native_library():
    library = ctypes.CDLL(sys.argv[2])
    library.start_pool()
    return library


def long_calls(library):
    library.run_in_pool(ctypes.c_double(0.2))


def short_calls(library):
    library.run_in_pool(ctypes.c_double(0.008))


def in_python(_):
    sum(range(300000))


def native():
    """Prints the CPU time that the process has used in each function."""
    library, seconds = native_library(), {}
    for function in [long_calls, in_python] * 2 + [short_calls, in_python] * 25:
        start = time.process_time()
        function(library)
        seconds[function.__name__] = seconds.get(function.__name__, 0) + time.process_time() - start
    print(json.dumps(seconds))


def background():
    native_library().start_background_work()
    time.sleep(0.6)


def with_polars():
    import polars

    keys = polars.int_range(1500000, eager=True).shuffle(0)
    table = polars.DataFrame({"key": keys % 250000, "x": keys * 0.5})
    start = time.process_time()
    rank(table, polars.col("x").rank().over("key"))
    print(json.dumps(time.process_time() - start))


def rank(table, expression):
    table.with_columns(expression)


def start(function, *arguments):
    threading.Thread(target=function, args=arguments, daemon=True).start()


def consume(jobs):
    while True:
        jobs.get()


def consume_until_none(jobs):
    for _ in iter(jobs.get, None):
        pass


def accept(listener):
    while True:
        listener.accept()


def await_reply(replies):
    for _ in range(5):
        replies.get()


def slow_part():
    time.sleep(0.6)


def mostly_idle():
    """Everything is idle, except for `slow_part`, and three threads that hang."""
    processes = multiprocessing.get_context("fork").Pool(2)
    library = native_library()
    library.start_stuck_thread()
    threads = ThreadPoolExecutor(4)
    list(threads.map(time.sleep, [0.01] * 4))
    listener = socket.socket()
    listener.bind(("127.0.0.1", 0))
    listener.listen(1)
    start(accept, listener)
    start(consume, queue.Queue())
    start(consume_until_none, queue.Queue())
    start(await_reply, queue.Queue())
    start(threads.submit(queue.Queue().get).result)
    print("ready", flush=True)
    while processes:
        slow_part()


def starved():
    """The consumer waits for a producer that will never run."""
    start(consume, queue.Queue())
    print("ready", flush=True)
    threading.Event().wait()


def starved_without_main_thread():
    start(consume, queue.Queue())
    start(threading.Event().wait)
    print("ready", flush=True)
    ctypes.CDLL(None).pthread_exit(None)


globals()[sys.argv[1]]()
