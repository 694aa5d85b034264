"""Servers on loopback: one that takes webhooks, and moto's SNS."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"])).decode()
        self.server.posts.append((dict(self.headers), body))
        self.server.paths.append(self.path)
        self.send_response(int(self.path[1:]) if self.path[1:].isdecimal() else 200)
        self.send_header("Location", "/elsewhere")
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *args):
        pass


@contextmanager
def _running(server):
    with server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def serving(monkeypatch):
    """The webhook server, where a path such as /500 gets that status; and boto3 pointed at moto.

    `server.sns` is moto's state: its topics, subscriptions and text messages.
    """
    from moto.core import DEFAULT_ACCOUNT_ID
    from moto.server import create_backend_app
    from moto.sns.models import sns_backends
    from werkzeug.serving import make_server

    server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
    server.posts, server.paths = [], []
    sns_backends.reset()
    server.sns = sns_backends[DEFAULT_ACCOUNT_ID]["us-east-1"]
    subscribe = server.sns.subscribe

    def leave_pending(*args, **kwargs):  # As SNS does with an address. moto confirms it at once.
        subscription = subscribe(*args, **kwargs)
        subscription.arn = "PendingConfirmation"
        return subscription

    server.sns.subscribe = leave_pending
    moto = make_server("127.0.0.1", 0, create_backend_app("sns"))
    with _running(server) as server.url, _running(moto) as sns_url:
        for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN", "AWS_IGNORE_CONFIGURED_ENDPOINT_URLS"):
            monkeypatch.delenv(name, raising=False)
        for name, value in {
            "AWS_ENDPOINT_URL_SNS": sns_url,
            "AWS_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "no_proxy": "127.0.0.1",
        }.items():
            monkeypatch.setenv(name, value)
        yield server
