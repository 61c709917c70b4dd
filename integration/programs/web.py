"""A WSGI application whose handler is busy, and answers with its worker's process id."""

import os

from leaf import leaf


def handler():
    leaf(0.02)
    return str(os.getpid()).encode()


def application(environ, start_response):
    body = handler()
    start_response("200 OK", [("Content-Length", str(len(body)))])
    return [body]
