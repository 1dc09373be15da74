"""The page: static files that hold no data, since they are served without the token."""

import socket
from pathlib import Path

from aiohttp import web

from fabwatch.model.address import Address

_FOLDER = Path(__file__).with_name("static")
_TYPES = {
    ".css": "text/css",
    ".html": "text/html",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
    ".txt": "text/plain",
}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self';"
    " base-uri 'none'; form-action 'none'; frame-ancestors 'none';"
    " require-trusted-types-for 'script'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",  # After an upgrade, old modules must not mix with new ones.
}


def page_url(external_url: str | None, listen: Address, tls: bool) -> str:
    """Return the page's base URL, for the links in alerts."""
    if listen.host in ("0.0.0.0", "::"):
        listen = listen._replace(host=socket.gethostname())
    return (external_url or f"{'https' if tls else 'http'}://{listen}").rstrip("/")


class Page:
    """The page's files, read once so that an upgrade cannot change them under a daemon."""

    def __init__(self) -> None:
        self._files = {
            path.relative_to(_FOLDER).as_posix(): (path.read_bytes(), _TYPES[path.suffix])
            for path in _FOLDER.rglob("*")
            if path.suffix in _TYPES
        }

    def response(self, name: str) -> web.Response:
        if name not in self._files:
            raise web.HTTPNotFound
        body, kind = self._files[name]
        return web.Response(body=body, content_type=kind, charset="utf-8", headers=_HEADERS)
