"""A threaded web server with three faults to find: `python slow_server.py PORT`.

/order is slow, /report makes every other request slow, and /transfer hangs if two requests meet.
"""

import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from socketserver import ThreadingMixIn

stock_lock = threading.Lock()
accounts = {"a": threading.Lock(), "b": threading.Lock()}


def ask_supplier() -> None:
    time.sleep(0.03)


def order(_: str) -> object:
    with stock_lock:
        ask_supplier()
    return "ordered"


def report(_: str) -> object:
    return sum(number * number % 7 for number in range(2_000_000))


def status(_: str) -> object:
    return "ok"


def transfer(names: str) -> object:
    with accounts[names[0]]:
        ask_supplier()
        with accounts[names[1]]:
            return "transferred"


ENDPOINTS = {"/order": order, "/report": report, "/status": status, "/transfer": transfer}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        body = str(ENDPOINTS[path](query)).encode()
        self.send_response(200)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: object) -> None:
        pass


class Server(ThreadingMixIn, HTTPServer):
    daemon_threads = True


Server(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
