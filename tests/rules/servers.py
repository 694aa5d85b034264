"""An HTTP server on loopback that takes webhooks, and speaks enough of SNS's protocol."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl

TOPIC = "arn:aws:sns:us-east-1:123456789012:SMDebugRules"


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"])).decode()
        status, answer = int(self.path[1:]) if self.path[1:].isdecimal() else 200, ""
        if body.startswith("Action="):
            self.server.sns.append(call := dict(parse_qsl(body)))
            answer = self._sns(call["Action"], call)
        else:
            self.server.posts.append((dict(self.headers), body))
        self.send_response(status)
        self.send_header("Location", "/elsewhere")
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer.encode())

    def _sns(self, action, call):
        subscribers = self.server.subscribers
        if action == "Subscribe":
            subscribers[call["Endpoint"]] = "PendingConfirmation"
        members = "".join(
            f"<member><Endpoint>{address}</Endpoint><SubscriptionArn>{arn}</SubscriptionArn></member>"
            for address, arn in subscribers.items()
        )
        result = {
            "CreateTopic": f"<TopicArn>{TOPIC}</TopicArn>",
            "ListSubscriptionsByTopic": f"<Subscriptions>{members}</Subscriptions>",
            "Subscribe": "<SubscriptionArn>pending confirmation</SubscriptionArn>",
            "Publish": "<MessageId>1</MessageId>",
        }[action]
        return f"<{action}Response><{action}Result>{result}</{action}Result></{action}Response>"

    def log_message(self, *args):
        pass


@contextmanager
def serving(monkeypatch):
    """The server, with boto3 pointed at it. A path such as /500 gets that status."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.posts, server.sns, server.subscribers = [], [], {}
        server.url = f"http://127.0.0.1:{server.server_port}"
        for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN", "AWS_IGNORE_CONFIGURED_ENDPOINT_URLS"):
            monkeypatch.delenv(name, raising=False)
        for name, value in {
            "AWS_ENDPOINT_URL_SNS": server.url,
            "AWS_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "no_proxy": "127.0.0.1",
        }.items():
            monkeypatch.setenv(name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()
