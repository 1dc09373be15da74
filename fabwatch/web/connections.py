"""Accepts connections, and keeps idle and slow clients from using up the daemon's files.

aiohttp neither caps connections nor times a request's body or its answer, and asyncio accepts
without limit, before any TLS handshake. So the sockets are accepted and counted here.
"""

import asyncio
import logging
import math
import resource
import socket
import ssl
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from aiohttp import web
from aiohttp.typedefs import Handler

from fabwatch.model.address import Address
from fabwatch.util.units import MINUTE

# Seconds for a whole request, or for one chunk of an answer. It is no usual scrape interval,
# so that an idle connection is not closed just as it is used again.
TIMEOUT = 25.0
MAX_CONNECTIONS = 1024

_TIMEOUT_WHEN_FULL = 0.5
_BACKOFF = 0.02  # Seconds without accepting. New clients wait in the kernel's backlog.
_CHUNK = 256 << 10

log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Client:
    socket: socket.socket
    task: asyncio.Task[None]
    waiting_since: float  # Infinite while the daemon is working on its request.


class Connections:
    def __init__(self, timeout: float = TIMEOUT, max_connections: int | None = None) -> None:
        # The other files are for sources, the store and receivers.
        share = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4
        self._timeout, self._max = timeout, max_connections or min(share, MAX_CONNECTIONS)
        self._clients: dict[int, _Client] = {}  # By file descriptor.
        self._warned_at = -math.inf

    @asynccontextmanager
    async def listen(
        self, protocol: Callable[[], asyncio.Protocol], address: Address, tls: ssl.SSLContext | None
    ) -> AsyncIterator[int]:
        """Yield the port in use. Raise OSError or UnicodeError if the address cannot be bound."""
        loop = asyncio.get_running_loop()

        async def connect(client: socket.socket) -> None:
            with suppress(OSError):  # A failed handshake, which closes the socket.
                await loop.connect_accepted_socket(protocol, client, ssl=tls)

        def start(client: socket.socket) -> None:
            task = asyncio.create_task(connect(client))
            self._clients[client.fileno()] = _Client(client, task, time.monotonic())

        async with await loop.create_server(protocol, *address, start_serving=False) as bound:
            listeners = [each.dup() for each in bound.sockets]
        tasks = [asyncio.create_task(self._expire())]
        try:
            for listener in listeners:
                listener.listen(socket.SOMAXCONN)
                tasks.append(asyncio.create_task(self._accept(listener, start)))
            yield listeners[0].getsockname()[1]
        finally:
            tasks += [client.task for client in self._clients.values()]
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            for listener in listeners:
                listener.close()

    @web.middleware
    async def middleware(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Time the client's part of a request, and never the daemon's."""
        try:
            await request.read()
            raw = request.get_extra_info("socket")
            client = self._clients[raw.fileno() if raw else -1]
        except (OSError, KeyError, web.RequestPayloadError):  # It has gone, or sent a bad body.
            raise web.HTTPBadRequest from None
        client.waiting_since = math.inf
        try:
            response = await handler(request)
        finally:
            client.waiting_since = time.monotonic()
        body = response.body if isinstance(response, web.Response) else None
        if not isinstance(body, bytes) or len(body) <= _CHUNK or request.method == "HEAD":
            return response
        # Written whole, it would be copied into a buffer for each client that does not read.
        stream = web.StreamResponse(status=response.status, headers=response.headers)
        stream.content_length = len(body)
        with suppress(OSError):
            await stream.prepare(request)
            for start in range(0, len(body), _CHUNK):
                await stream.write(memoryview(body)[start : start + _CHUNK])
                await asyncio.sleep(0)  # A write to a client that keeps up would never yield.
                client.waiting_since = time.monotonic()
        return stream

    async def _accept(
        self, listener: socket.socket, start: Callable[[socket.socket], None]
    ) -> None:
        while True:
            await _readable(listener)
            self._prune_closed()
            try:
                while len(self._clients) < self._max:
                    start(listener.accept()[0])
                self._warn(f"{self._max} connections are open, which is the limit")
            except (BlockingIOError, ConnectionAbortedError):
                continue
            except OSError as error:
                self._warn(f"cannot accept a connection: {error.strerror}")
            self._close_slow(_TIMEOUT_WHEN_FULL, self._max // 4 + 1)
            await asyncio.sleep(_BACKOFF)

    async def _expire(self) -> None:
        while True:
            await asyncio.sleep(self._timeout / 10)
            self._prune_closed()
            self._close_slow(self._timeout, len(self._clients))

    def _prune_closed(self) -> None:
        self._clients = {x: each for x, each in self._clients.items() if each.socket.fileno() >= 0}

    def _close_slow(self, timeout: float, count: int) -> None:
        """Close up to `count` clients that have kept the daemon waiting, the longest first."""
        before = time.monotonic() - timeout
        slow = (each for each in self._clients.values() if each.waiting_since < before)
        for client in sorted(slow, key=lambda x: x.waiting_since)[:count]:
            with suppress(OSError):  # Its transport sees the end, and closes it.
                client.socket.shutdown(socket.SHUT_RDWR)

    def _warn(self, problem: str) -> None:
        if time.monotonic() > self._warned_at + 10 * MINUTE:
            self._warned_at = time.monotonic()
            log.warning("%s; closing idle and slow clients", problem)


async def _readable(listener: socket.socket) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(listener, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(listener)
