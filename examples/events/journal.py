"""Each function here causes one kind of event: writes, page faults, or calls of getenv."""

import ctypes
import mmap
import os


def save_entries(descriptor: int) -> None:
    for number in range(30):
        os.write(descriptor, f"entry {number}\n".encode())


def save_index(descriptor: int) -> None:
    for _ in range(10):
        os.write(descriptor, b"index\n")


def fill_cache() -> None:
    with mmap.mmap(-1, 200 * mmap.PAGESIZE) as cache:
        for offset in range(0, len(cache), mmap.PAGESIZE):
            cache[offset] = 1


def read_settings() -> None:
    libc = ctypes.CDLL(None)
    for _ in range(20):
        libc.getenv(b"JOURNAL_STYLE")


def main() -> None:
    read_settings()
    fill_cache()
    descriptor = os.open(os.devnull, os.O_WRONLY)
    save_entries(descriptor)
    save_index(descriptor)


if __name__ == "__main__":
    main()
