"""With real web servers on loopback, profiles show the request handler and no request fails."""

import os
import signal
import socket
from http.client import HTTPConnection

import pytest
from support.install import python_with_wheel
from support.lab import TIMEOUT, wait_until
from support.machine import PROGRAMS
from support.matrix import by_default
from support.perf import assert_nearly_all, seen_after_attaching

GUNICORN = ["gunicorn", "--bind", "fd://{fd}", "--workers", "2"]
SERVERS = {
    "prefork": [*GUNICORN, "--preload", "--max-requests", "{recycle}", "web"],
    "gevent": [*GUNICORN, "--worker-class", "gevent", "web"],
    "uwsgi": ["uwsgi", "--http-socket", "fd://{fd}", "--wsgi-file", str(PROGRAMS / "web.py")],
    "uwsgi-prefork": ["uwsgi", "--http-socket", "fd://{fd}", "-w", "web", "--master", "-p", "2"],
}
CHAIN = ["application", "handler", "leaf"]

pytestmark = [
    pytest.mark.parametrize("server", SERVERS),
    pytest.mark.parametrize(
        "version",
        by_default("3.11", among=["3.6", "3.9", "3.11"]),
    ),
]


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener


def command(server, version, listener, recycle):
    folder = python_with_wheel(version, "gevent", "gunicorn", "uwsgi").parent
    program, *words = (it.format(fd=listener.fileno(), recycle=recycle) for it in SERVERS[server])
    return [folder / program, *words]


def get(listener):
    """Send a request, and return the process id of the worker that answers."""
    connection = HTTPConnection(*listener.getsockname(), timeout=TIMEOUT)
    connection.request("GET", "/")
    with connection.getresponse() as response:
        assert response.status == 200
        return int(response.read())


def test_a_server_recorded_from_launch_shows_its_handler(perf, listener, server, version, setup):
    words = command(server, version, listener, recycle=4)
    with perf.launched(setup, *words, pass_fds=[listener.fileno()]) as pid:
        workers = {get(listener) for _ in range(20)}
        os.kill(pid, signal.SIGINT)
    assert server != "prefork" or len(workers) > 3
    assert_nearly_all([it.chain[-3:] for it in perf.busy_samples()], CHAIN)


def test_a_running_worker_shows_its_handler(lab, perf, listener, server, version, setup):
    words = command(server, version, listener, recycle=1000)
    lab.start(*words, env=setup.env, pass_fds=[listener.fileno()])
    worker, answered = get(listener), []
    with perf.attached(setup, worker):
        wait_until(lambda: answered.append(get(listener)) or answered.count(worker) == 6, "answers")
    expected = seen_after_attaching(setup, CHAIN, "leaf")
    assert_nearly_all([it.chain[-3:] for it in perf.busy_samples()], expected)
