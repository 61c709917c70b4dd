"""`perftramp serve` answers requests for profiles, and samples only meanwhile."""

import contextlib
import http.client
import os
import re
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.clocks import clock_comparison
from support.formats import weight_under
from support.lab import wait_until
from support.machine import PROGRAMS, need

PATH = "/debug/pprof/profile"
RATE = 99


class Server:
    def __init__(self, command, *arguments):
        self.command = command
        self.process = command.lab.start(command.program, "serve", "--listen", 0, *arguments)
        said = self.process.read_line(self.process.stderr)
        self.port = int(re.search(r"at http://127\.0\.0\.1:(\d+)/", said)[1])

    def send(self, path, method="GET"):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        connection.request(method, path)
        return connection

    def stacks(self, connection):
        response = connection.getresponse()
        assert response.status == 200, response.read()
        (self.command.lab.folder / "answer.pb.gz").write_bytes(response.read())
        return self.command.report("answer.pb.gz")[1]

    def perf_events(self):
        folder = Path(f"/proc/{self.process.pid}/fd")
        count = 0
        for link in folder.iterdir():
            with contextlib.suppress(FileNotFoundError):
                count += "perf_event" in os.readlink(link)
        return count


def running(command, *phases):
    return ["--", command.python, PROGRAMS / "phases.py", *phases]


def test_go_tool_pprof_shows_the_busy_function_and_our_refusals(lab, command):
    need(shutil.which("go"), "Go, for pprof")
    process = lab.start(*running(command, "first:600")[1:])
    server = Server(command, "-p", process.pid)
    pprof = ["go", "tool", "pprof", "-top", "-cum"]
    options = {"env": {"GOCACHE": os.environ.get("GOCACHE") or Path.home() / ".cache/go-build"}}

    out = lab.run(*pprof, f"http://127.0.0.1:{server.port}{PATH}?seconds=1", **options).out
    assert re.search(r"Type: cpu\n.*\nDuration: 1s", out), out
    assert re.search(r"100%  first \(\S*phases.py\)", out), out
    said = lab.run(
        *pprof, f"http://127.0.0.1:{server.port}/debug/pprof/heap", status=None, **options
    ).err
    assert "perftramp serves only" in said

    server.process.send_signal(signal.SIGTERM)
    server.process.finish()
    assert process.poll() is None


@pytest.mark.compares_clocks
def test_overlapping_requests_share_one_session_and_get_their_own_seconds(command):
    server = Server(command, "--wall", *running(command, "first:600"))
    assert server.perf_events() == 0
    long = server.send(f"{PATH}?seconds=3")
    wait_until(server.perf_events, "the sampling")
    short = server.stacks(server.send(f"{PATH}?seconds=1"))
    events = server.perf_events()
    assert server.stacks(server.send(f"{PATH}?seconds=1")) and server.perf_events() <= events

    with clock_comparison():
        assert short.total() == pytest.approx(RATE, rel=0.1)
        assert server.stacks(long).total() == pytest.approx(3 * RATE, rel=0.05)
    wait_until(lambda: server.perf_events() == 0, "the end of the sampling")


def test_sampling_ends_when_the_client_has_gone(command):
    server = Server(command, *running(command, "first:600"))
    connection = server.send(f"{PATH}?seconds=300")
    wait_until(server.perf_events, "the sampling")
    connection.close()
    wait_until(lambda: server.perf_events() == 0, "the end of the sampling")


def test_a_request_gets_what_there_is_when_the_program_ends(command):
    server = Server(command, *running(command, "at_request", "first:0.5"))
    server.process.read_line()
    connection = server.send(f"{PATH}?seconds=300")
    wait_until(server.perf_events, "the sampling")
    server.process.write_line()
    assert weight_under(server.stacks(connection), "first") > 0
    server.process.finish()


def test_the_program_gets_signals_and_gives_the_exit_status(command):
    server = Server(command, *running(command, "at_request"))
    server.process.read_line()
    server.process.send_signal(signal.SIGTERM)
    server.process.wait()
    server.process.finish(status=128 + signal.SIGTERM)


def test_seconds_and_clients_are_bounded(command):
    server = Server(command, *running(command, "at_request"))
    assert server.send(f"{PATH}?seconds=301").getresponse().status == 400
    assert server.send(PATH, "POST").getresponse().status == 405

    with ThreadPoolExecutor(9) as pool:
        connections = [server.send(f"{PATH}?seconds=2") for _ in range(9)]
        statuses = pool.map(lambda connection: connection.getresponse().status, connections)
        assert sorted(statuses) == [200] * 8 + [503]


def test_an_address_that_is_taken_is_refused_before_the_program_runs(lab, command):
    server = Server(command, *running(command, "at_request"))
    said = command.run("serve", "--listen", server.port, "--", "touch", "ran", status=1).err
    assert "give --listen another" in said and not (lab.folder / "ran").exists()
