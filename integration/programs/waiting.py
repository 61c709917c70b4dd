"""Blocks in a call that depends on a setting of its socket or terminal: waiting.py WAIT [threaded].

It prints "ready", makes the call, prints the result, and waits for its input to end. A child sends
the bytes that a read lacks once the file "go" exists.
"""

import ctypes
import errno
import os
import socket
import struct
import sys
import termios
import threading
import time
import tty

LIBC = ctypes.CDLL(None, use_errno=True)
TIMEOUT = 2
keep_open = []


def in_child(work):
    if os.fork() == 0:
        try:
            os.closerange(0, 3)
            work()
        finally:
            os._exit(0)


def terminal(minimum, tenths=0):
    master, slave = os.openpty()
    tty.setraw(slave)
    settings = termios.tcgetattr(slave)
    settings[6][termios.VMIN], settings[6][termios.VTIME] = minimum, tenths
    termios.tcsetattr(slave, termios.TCSANOW, settings)
    return slave, master


def sockets(option, value):
    ours, theirs = socket.socketpair()
    ours.setsockopt(socket.SOL_SOCKET, option, value)
    return ours.detach(), theirs.detach()


def timeval(seconds):
    return struct.pack("ll", int(seconds), int(seconds % 1 * 1e6))


def read_in_two_parts(ours, theirs):
    def send_rest():
        while not os.path.exists("go"):
            time.sleep(0.01)
        os.write(theirs, b"defghij")

    os.write(theirs, b"abc")
    in_child(send_rest)
    return lambda: os.read(ours, 100).decode()


def vmin():
    return read_in_two_parts(*terminal(10))


def rcvlowat():
    return read_in_two_parts(*sockets(socket.SO_RCVLOWAT, 10))


def timing(function, *arguments):
    """The result is the call's error, and the seconds by which it has outlasted its timeout."""

    def call():
        start = time.monotonic()
        error = errno.errorcode[ctypes.get_errno()] if function(*arguments) else "none"
        return f"{error} {time.monotonic() - start - TIMEOUT}"

    return call


def vtime():
    return timing(LIBC.read, terminal(0, 10 * TIMEOUT)[0], ctypes.create_string_buffer(9), 9)


def rcvtimeo():
    ours, _ = sockets(socket.SO_RCVTIMEO, timeval(TIMEOUT))
    return timing(LIBC.read, ours, ctypes.create_string_buffer(9), 9)


def listener():
    keep_open.append(socket.socket())
    keep_open[0].bind(("127.0.0.1", 0))
    keep_open[0].listen(0)
    return keep_open[0]


def accept():
    server = listener()
    server.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, timeval(TIMEOUT))
    return timing(LIBC.accept, server.fileno(), None, None)


def connect():
    """The first connection fills the listener's queue."""
    host, port = listener().getsockname()
    client = socket.socket()
    keep_open.extend([client, socket.create_connection((host, port))])
    client.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, timeval(TIMEOUT))
    address = struct.pack("H", socket.AF_INET) + struct.pack("!H4s8x", port, socket.inet_aton(host))
    return timing(LIBC.connect, client.fileno(), address, len(address))


def loop_of_timeouts():
    ours, _ = sockets(socket.SO_RCVTIMEO, timeval(0.4))
    buffer = ctypes.create_string_buffer(9)
    return lambda: any(LIBC.read(ours, buffer, 9) >= 0 for _ in range(1000))


def plain_socket():
    ours, _ = sockets(socket.SO_RCVLOWAT, 1)
    return lambda: os.read(ours, 100)


def plain_terminal():
    ours, _ = terminal(1)
    return lambda: os.read(ours, 100)


def master_of_terminal():
    _, ours = terminal(10)
    return lambda: os.read(ours, 100)


def trickle():
    """A child sends single bytes so fast that the reader is often running."""
    ours, theirs = sockets(socket.SO_RCVLOWAT, 50)

    def send():
        os.close(ours)
        while os.write(theirs, b"x"):
            pass

    def receive():
        while not os.path.exists("go"):
            if len(os.read(ours, 100)) < 50:
                return "short"
            sum(range(1000))
        return "whole"

    in_child(send)
    return receive


call = globals()[sys.argv[1]]()
if "threaded" in sys.argv:
    threading.Thread(target=threading.Event().wait, daemon=True).start()
print("ready", flush=True)
print(call(), flush=True)
sys.stdin.read()
