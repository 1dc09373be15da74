"""The page: static files that hold no data, since they are served without the token."""

from pathlib import Path

from aiohttp import web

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
# Read once, so that an upgrade cannot change them under a running daemon.
_FILES = {
    path.relative_to(_FOLDER).as_posix(): (path.read_bytes(), _TYPES[path.suffix])
    for path in _FOLDER.rglob("*")
    if path.suffix in _TYPES
}


def response(name: str) -> web.Response:
    if name not in _FILES:
        raise web.HTTPNotFound
    body, kind = _FILES[name]
    return web.Response(body=body, content_type=kind, charset="utf-8", headers=_HEADERS)
