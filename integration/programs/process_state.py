"""Uses the library while the kernel kills the process for any change to its process-wide state."""

import ctypes
import os
import resource
import signal
import struct
from typing import List, Tuple

import perftramp
from checks import new_function, run_named

Rule = Tuple[int, int, int, int]

PR_SET_SECCOMP, PR_SET_NO_NEW_PRIVS, SECCOMP_MODE_FILTER = 22, 38, 2
LOAD_WORD, JUMP_IF_EQUAL, RETURN = 0x20, 0x15, 0x06
KILL, ALLOW = 0, 0x7FFF0000
#: The system calls that always change the state.
ALWAYS_CHANGING = {
    "alarm": 37,
    "setitimer": 38,
    "clone": 56,
    "chdir": 80,
    "fchdir": 81,
    "umask": 95,
    "personality": 135,
    "setpriority": 141,
    "mlockall": 151,
    "prctl": 157,
    "setrlimit": 160,
    "sched_setaffinity": 203,
    "timer_create": 222,
    "unshare": 272,
    "clone3": 435,
}
#: Those that change it unless one argument is null, with the position of that argument.
SOMETIMES_CHANGING = {"rt_sigaction": (13, 1), "sigaltstack": (131, 0), "prlimit64": (302, 2)}


def forbid_changes() -> None:
    rules: List[Rule] = [(LOAD_WORD, 0, 0, 0)]
    for number in ALWAYS_CHANGING.values():
        rules += [(JUMP_IF_EQUAL, 0, 1, number), (RETURN, 0, 0, KILL)]
    for number, position in SOMETIMES_CHANGING.values():
        rules += [
            (JUMP_IF_EQUAL, 0, 4, number),
            (LOAD_WORD, 0, 0, 16 + 8 * position),
            (JUMP_IF_EQUAL, 1, 0, 0),
            (RETURN, 0, 0, KILL),
            (RETURN, 0, 0, ALLOW),
        ]
    rules.append((RETURN, 0, 0, ALLOW))
    packed = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
    program = struct.pack("HP", len(rules), ctypes.addressof(packed))
    prctl = ctypes.CDLL(None).prctl
    assert prctl(PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, [1, 0, 0, 0])) == 0
    assert prctl(PR_SET_SECCOMP, ctypes.c_ulong(SECCOMP_MODE_FILTER), program) == 0


def set_open_file_limit(soft: int) -> None:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def name_functions(backend: str) -> None:
    set_open_file_limit(1024)
    forbid_changes()
    with perftramp.active(backend):
        for number in range(1500):
            new_function("named_%d" % number, body="[0 for _ in 'loop']" if number < 9 else "0")()
    # The interpreter's own shutdown resets a signal handler.
    os._exit(0)


def next_descriptors(limit: str) -> List[List[int]]:
    """The numbers that the program's next files get, before and after activation."""

    def try_some() -> List[int]:
        numbers = [os.open(os.devnull, os.O_RDONLY) for _ in range(20)]
        for number in numbers:
            os.close(number)
        return numbers

    set_open_file_limit(int(limit))
    before = try_some()
    perftramp.activate()
    return [before, try_some()]


def pending_signal() -> bool:
    """Whether the program's own pending SIGPIPE outlives a warning to a closed pipe."""
    reader, writer = os.pipe()
    os.dup2(writer, 2)
    os.close(reader)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
    try:
        os.write(writer, b"lost")
    except BrokenPipeError:
        pass
    perftramp.activate(mode="mixed", lines=True)
    assert perftramp.status()["problems"]
    return signal.SIGPIPE in signal.sigpending()


run_named(globals())
