"""For programs that hold several checks, and run the one that their first argument names."""

import contextlib
import json
import sys


@contextlib.contextmanager
def raises(kind, text=""):
    try:
        yield
    except kind as error:
        assert text in str(error), error
    else:
        raise AssertionError(f"no {kind.__name__}")


def new_function(name, file="<made>", body="pass", **names):
    """A function whose code has never run."""
    exec(compile(f"def {name}(): {body}", file, "exec"), names)
    return names[name]


def run_named(functions):
    """Call the named function with the other arguments, and print its result as JSON."""
    print(json.dumps(functions[sys.argv[1]](*sys.argv[2:])), flush=True)


def deny_write_execute():
    import ctypes

    assert ctypes.CDLL(None).prctl(65, 1, 0, 0, 0) == 0, "the kernel lacks PR_SET_MDWE"
