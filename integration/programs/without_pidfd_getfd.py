"""Runs its arguments as on Linux before 5.6, where there is no pidfd_getfd."""

import ctypes
import errno
import os
import struct
import sys

PIDFD_GETFD, PR_SET_SECCOMP, PR_SET_NO_NEW_PRIVS, FILTER = 438, 22, 38, 2
RULES = [
    (0x20, 0, 0, 0),  # Load the call's number.
    (0x15, 0, 1, PIDFD_GETFD),  # Skip one rule unless it is this.
    (0x06, 0, 0, 0x50000 | errno.ENOSYS),
    (0x06, 0, 0, 0x7FFF0000),  # Allow.
]

rules = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in RULES))
program = struct.pack("HP", len(RULES), ctypes.addressof(rules))
prctl = ctypes.CDLL(None).prctl
assert prctl(PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, [1, 0, 0, 0])) == 0
assert prctl(PR_SET_SECCOMP, ctypes.c_ulong(FILTER), program) == 0
os.execvp(sys.argv[1], sys.argv[1:])
