"""moto's S3 server on loopback, which can be stopped and started again, and logs its requests."""

import logging
import threading
from typing import NamedTuple

from moto.server import create_backend_app
from werkzeug.serving import make_server


class Request(NamedTuple):
    method: str
    path: str
    query: str
    answer_bytes: int


class Server:
    def __init__(self):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.port, self.requests = 0, []
        # A function of a request's WSGI variables. It may give a status and an error's code.
        self.interfere = None
        self._app, self._server = create_backend_app("s3"), None
        self.start()

    def start(self):
        if self._server is None:
            self._server = make_server("127.0.0.1", self.port, self._answer, threaded=True)
            self.port = self._server.server_port
            threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()

    def stop(self):
        server, self._server = self._server, None
        server.shutdown()
        server.server_close()

    def _answer(self, environ, start_response):
        if self.interfere and (error := self.interfere(environ)):
            environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
            start_response(f"{error[0]} Error", [("Content-Type", "application/xml")])
            return [f"<Error><Code>{error[1]}</Code><Message>No.</Message></Error>".encode()]
        body = b"".join(self._app(environ, start_response))
        names = "REQUEST_METHOD", "PATH_INFO", "QUERY_STRING"
        self.requests.append(Request(*map(environ.get, names), len(body)))
        return [body]
