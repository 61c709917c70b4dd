"""Programs whose Python frames turn up where a profiler has already looked. argv[1] names one."""

import ctypes
import sys
import time

SECONDS = 0.3


def one() -> None:
    time.sleep(SECONDS)


def two() -> None:
    time.sleep(SECONDS)


def three() -> None:
    time.sleep(SECONDS)


def callbacks() -> None:
    """A native thread gets a new thread state for each callback. argv[2] is native_caller.so."""
    callback = ctypes.CFUNCTYPE(None)
    functions = (callback * 3)(callback(one), callback(two), callback(three))
    ctypes.CDLL(sys.argv[2]).call_in_new_thread(functions, len(functions))


def sub_interpreter() -> None:
    """The main thread gets a second thread state for each call."""
    import _interpreters

    interpreter = _interpreters.create()
    for name in "one", "two", "three":
        source = f"import time\ndef {name}(): time.sleep({SECONDS})\n{name}()"
        _interpreters.run_string(interpreter, source)
        time.sleep(0.02)


def job_with_and_without_awaiter() -> None:
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    async def handler() -> None:
        await asyncio.get_running_loop().run_in_executor(pool, one)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(one).result()
        asyncio.run(handler())
        pool.submit(one).result()


def short_jobs_with_and_without_awaiter() -> None:
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    def job(seconds: float) -> None:
        time.sleep(seconds)

    async def handler() -> None:
        await asyncio.get_running_loop().run_in_executor(pool, job, SECONDS / 10)

    with ThreadPoolExecutor(1) as pool:
        for _ in range(10):
            asyncio.run(handler())
            pool.submit(job, SECONDS / 5).result()


globals()[sys.argv[1]]()
