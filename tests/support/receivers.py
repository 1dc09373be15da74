"""Local servers that refuse what each service is documented to refuse.

Each is a context manager. `bodies` are what it accepted, `requests` the same with their paths and
headers, and `refusals` why it answered 400. `replies` are answered first, one to a request: a
status, (status, headers), (status, headers, body), or HANG. While `outage` holds one of these, it
answers every request. With `limited=True` it enforces the service's rate limit.
"""

import json
import math
import socket
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import urlsplit

HANG = "hang"


class Request(NamedTuple):
    path: str
    headers: dict
    raw: bytes
    time: float


class RefusedError(Exception):
    pass


def require(condition, rule):
    if not condition:
        raise RefusedError(rule)


def require_text(text, limit, what):
    require(isinstance(text, str) and text.strip(), f"{what} is empty")
    require(len(text.encode("utf-16-le")) // 2 <= limit, f"{what} is over {limit} characters")


class Service(ThreadingHTTPServer):
    """A webhook that takes any JSON."""

    request_queue_size = 256
    success = 200, {}, ""
    rate = 100, 1.0  # So many requests in so many seconds.

    def __init__(self, replies=(), limited=False, tls=None):
        self.replies, self.outage, self.limited = list(replies), None, limited
        self.bodies, self.requests, self.refusals = [], [], []
        self.attempts = self.throttled = 0
        self.lock, self.closing = threading.Lock(), threading.Event()
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"http{'s' if tls else ''}://127.0.0.1:{self.server_port}/secret-path"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *failure):
        self.closing.set()
        self.shutdown()
        self.server_close()

    @property
    def texts(self):
        """What a person would read of each message, still escaped."""
        return [self.text(body) for body in self.bodies]

    def text(self, body):
        return json.dumps(body, ensure_ascii=False)

    def check(self, body, size):
        pass

    def too_fast(self, wait):
        return 429, {"Retry-After": str(math.ceil(wait))}, ""

    def accepted(self, body):
        return self.success

    def allowance(self):
        """The requests left now, and the seconds until there is one more."""
        (most, period), now = self.rate, time.monotonic()
        recent = [each.time for each in self.requests[-most:] if now - each.time < period]
        return most - len(recent), recent[0] + period - now if recent else 0

    def answer(self, request):
        self.attempts += 1
        if scripted := self.outage or (self.replies and self.replies.pop(0)):
            if scripted == HANG:
                return HANG
            status, *rest = (scripted,) if isinstance(scripted, int) else scripted
            if status >= 300:
                return status, *rest, *({}, "")[len(rest) :]
        left, wait = self.allowance()
        if self.limited and not left:
            self.throttled += 1
            return self.too_fast(wait)
        try:
            require(request.headers.get("Content-Type") == "application/json", "it is not JSON")
            body = json.loads(request.raw.decode())
            self.check(body, len(request.raw))
        except (RefusedError, LookupError, TypeError, ValueError) as error:
            self.refusals.append(repr(error))
            return 400, {}, "invalid_payload"
        self.requests.append(request)
        self.bodies.append(body)
        return self.accepted(body)


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        size = int(self.headers["Content-Length"])
        if len(raw := self.rfile.read(size)) < size:  # The sender was killed.
            return
        with self.server.lock:
            reply = self.server.answer(Request(self.path, self.headers, raw, time.monotonic()))
        if reply == HANG:
            self.server.closing.wait()
            return
        status, headers, text = reply
        try:
            self.send_response(status)
            for name, value in {**headers, "Content-Length": len(text.encode())}.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(text.encode())
        except ConnectionError:
            pass

    def do_CONNECT(self):
        """As a web proxy, whose every tunnel leads to the local server in `tunnel_to`."""
        self.server.requests.append(Request(self.path, self.headers, b"", time.monotonic()))
        self.send_response(self.server.outage or 200)
        self.end_headers()
        if not self.server.outage:
            with socket.create_connection(self.server.tunnel_to.server_address) as far:
                threading.Thread(target=_relay, args=(far, self.connection), daemon=True).start()
                _relay(self.connection, far)

    def log_message(self, *arguments):
        pass


def _relay(source, sink):
    with suppress(OSError):
        while data := source.recv(65536):
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)


class SlackServer(Service):
    success = 200, {}, "ok"
    rate = 3, 3.0  # One a second, with short bursts.

    def check(self, body, size):
        require_text(body["text"], 4000, "text")
        require(len(body["blocks"]) <= 50, "there are over 50 blocks")
        require_text(self.text(body), 12_000, "the blocks' text")
        for block in body["blocks"]:
            kind, text = block["type"], block["text"]
            require_text(text["text"], {"header": 150, "section": 3000}[kind], kind)
            allowed = ("plain_text",) if kind == "header" else ("plain_text", "mrkdwn")
            require(text["type"] in allowed, f"a {kind} cannot be {text['type']}")
            require(text["type"] == "plain_text" or "emoji" not in text, "mrkdwn has no emoji")

    def text(self, body):
        return "\n".join(block["text"]["text"] for block in body["blocks"])


class TeamsServer(Service):
    """Stricter than Workflows, which answers 202 to a card that it cannot show."""

    success = 202, {}, ""
    rate = 4, 1.0

    def check(self, body, size):
        require(size <= 21_000, "it is over 21 KB")
        require(body["type"] == "message", "it is no message")
        (attachment,) = body["attachments"]
        require(attachment["contentType"] == "application/vnd.microsoft.card.adaptive", "no card")
        card = attachment["content"]
        require((card["type"], card["version"]) == ("AdaptiveCard", "1.2"), "no card of 1.2")
        for block in card["body"]:
            require(block["type"] == "RichTextBlock", "a block is not a RichTextBlock")
            for run in block["inlines"]:
                require(run["type"] == "TextRun" and run["text"], "an inline is not a TextRun")
        for action in card["actions"]:
            require(action["type"] == "Action.OpenUrl" and action["url"], "an action has no url")

    def text(self, body):
        blocks = body["attachments"][0]["content"]["body"]
        return "\n".join(run["text"] for block in blocks for run in block["inlines"])


class DiscordServer(Service):
    rate = 5, 2.0

    def check(self, body, size):
        require(1 <= len(body["embeds"]) <= 10, "there must be 1 to 10 embeds")
        require_text(self.text(body), 6000, "the embeds' text")
        for embed in body["embeds"]:
            for part, limit in {"title": 256, "description": 4096, "url": 2048}.items():
                if part in embed:
                    require_text(embed[part], limit, part)
            require("." in urlsplit(embed.get("url", "//a.b")).hostname, "url's host has no dot")
            require(isinstance(embed.get("color", 0), int), "color is not an integer")

    def text(self, body):
        parts = (embed.get(x) for embed in body["embeds"] for x in ("title", "description"))
        return "\n".join(filter(None, parts))

    def too_fast(self, wait):
        status, headers, _ = super().too_fast(wait)
        return status, headers, json.dumps({"retry_after": wait, "global": False})

    def accepted(self, body):
        left, wait = self.allowance()
        headers = {"X-RateLimit-Remaining": left, "X-RateLimit-Reset-After": wait}
        return 200, headers if self.limited else {}, "{}"


class MattermostServer(Service):
    success = 200, {}, "ok"
    rate = 10, 1.0

    def check(self, body, size):
        require_text(body["text"], 16_383, "text")  # The real one would make several posts of it.

    def text(self, body):
        return body["text"]


class PagerDutyServer(Service):
    """`open` maps each dedup key to its state. `pages` counts the incidents that were opened."""

    success = 202, {}, '{"status": "success"}'
    rate = 120, 60.0

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.open, self.pages = {}, 0

    def check(self, body, size):
        require(size <= 512_000, "it is over 512 KB")
        require(len(body["routing_key"]) == 32, "routing_key must have 32 characters")
        require(body["event_action"] in ("trigger", "acknowledge", "resolve"), "unknown action")
        require_text(body["dedup_key"], 255, "dedup_key")
        if body["event_action"] == "trigger":
            payload = body["payload"]
            require_text(payload["summary"], 1024, "summary")
            require_text(payload["source"], 1024, "source")
            require(payload["severity"] in ("critical", "error", "warning", "info"), "severity")

    def accepted(self, body):
        key, action = body["dedup_key"], body["event_action"]
        if action == "resolve":
            self.open.pop(key, None)
        elif action == "acknowledge" and key in self.open:
            self.open[key] = "acknowledged"
        elif action == "trigger" and key not in self.open:
            self.open[key] = "triggered"
            self.pages += 1
        return self.success


CHATS = {
    "slack": SlackServer,
    "teams": TeamsServer,
    "discord": DiscordServer,
    "mattermost": MattermostServer,
}
