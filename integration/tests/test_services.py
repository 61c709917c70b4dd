"""In a real server under load, `record --wall` puts the cause of a slow request first."""

import re
import socket
from collections import Counter

import pytest
from support.clocks import clock_comparison
from support.formats import read_folded, weight_through
from support.install import python_with_wheel
from support.machine import PROGRAMS

SHARES = {"query_database": 0.6, "check_stock": 0.24, "block_the_loop": 0.12, "compute": 0.04}


def record_under_load(command, python, server, clients, path="/"):
    """`server` is its arguments, in which {} stands for the descriptor of the listening socket."""
    lab = command.lab
    with socket.create_server(("127.0.0.1", 0)) as listener:
        words = [word.format(listener.fileno()) for word in server.split()]
        process = lab.start(python, "-m", *words, pass_fds=[listener.fileno()])
        port = listener.getsockname()[1]
    lab.start(python, PROGRAMS / "services.py", port, clients, path).read_line()
    done = command.run("record", "--wall", "-d", 3, "-p", process.pid, "-o", command.folded)
    # Other tests compete for the processors, which makes the requests' own work take longer.
    stacks = read_folded(command.folded).items()
    stacks = Counter({stack: count for stack, count in stacks if stack[-1] != "[waiting: CPU]"})
    return re.search(r"own code.*\n.*%  (\S+)", done.err)[1], stacks


@pytest.mark.parametrize("loop, clients", [("asyncio", 2), ("uvloop", 8)])
@pytest.mark.compares_clocks
def test_each_part_of_a_fastapi_request_has_its_share(command, loop, clients):
    python = python_with_wheel("3.13", "fastapi", "uvicorn", "uvloop")
    server = f"uvicorn --fd {{}} --loop {loop} --no-access-log --factory services:with_fastapi"
    first, stacks = record_under_load(command, python, server, clients)

    middleware = "with_fastapi.<locals>.pass_through"
    names = {**{it: it for it in SHARES}, "query_database": "with_fastapi.<locals>.query_database"}
    found = {it: weight_through(stacks, middleware, names[it]) / stacks.total() for it in SHARES}
    with clock_comparison():
        assert found == pytest.approx(SHARES, abs=0.05)
        assert first == names["query_database"]


@pytest.mark.compares_clocks
def test_a_streamed_response_counts_once(command):
    python = python_with_wheel("3.13", "fastapi", "uvicorn", "uvloop")
    server = "uvicorn --fd {} --no-access-log --factory services:with_fastapi"
    first, stacks = record_under_load(command, python, server, 2, "/stream")
    with clock_comparison():
        assert first == "with_fastapi.<locals>.rows"
        assert weight_through(stacks, first) > 0.85 * stacks.total()


@pytest.mark.compares_clocks
def test_a_gevent_request_has_its_wait(command):
    python = python_with_wheel("3.13", "gunicorn", "gevent", "packaging")
    server = "gunicorn -k gevent -b fd://{} services:with_wsgi"
    first, stacks = record_under_load(command, python, server, 4)
    with clock_comparison():
        assert first == "ask_supplier"
        assert weight_through(stacks, "with_wsgi", "ask_supplier") > 0.85 * stacks.total()
