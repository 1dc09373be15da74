"""A switch's subscription, Get and Set. The only module that imports the `gnmi` extra."""

import asyncio
import json
import logging
import re
import ssl
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import grpc
from pygnmi.spec.v080 import gnmi_pb2, gnmi_pb2_grpc

from fabwatch.collectors.base import CollectorContext
from fabwatch.collectors.gnmi.settings import ConnectionSettings, SwitchSettings
from fabwatch.formats.gnmi.messages import (
    Element,
    Notification,
    leaves,
    parse_notification,
    path_text,
)
from fabwatch.formats.gnmi.paths import Leaves, PathTable, Subscription
from fabwatch.formats.targets import Target
from fabwatch.util.errors import FabwatchError, SourceError
from fabwatch.util.tasks import Backoff, cancel
from fabwatch.util.units import MINUTE, duration_text

SLOW_INTERVAL = MINUTE

_ENCODINGS = ("PROTO", "JSON_IETF", "JSON")
# Some switches never mark the end of the first sample, so a pause also counts as its end.
_FIRST_SAMPLE_WAITS = (30, *[2] * 60)
_OPTIONS = (
    ("grpc.max_receive_message_length", 64 << 20),
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),  # Or a new channel inherits the last one's backoff.
)
# A switch's own error text is never shown, since it may quote the password.
_UNAVAILABLE = {
    "certificate|handshake|verif": "the TLS handshake failed: check ca_file and server_name",
    "refused": "connection refused",
    "resol": "its name does not resolve",
    "timed out": "no answer",
}
_UNSUPPORTED = grpc.StatusCode.UNIMPLEMENTED, grpc.StatusCode.INVALID_ARGUMENT
_FIRST_BACKOFF, _MAX_BACKOFF = 1.0, MINUTE
_SILENT_SAMPLES = 1.5

log = logging.getLogger(__name__)


class _RefusedError(SourceError):
    """The switch answers, but does not give what was asked."""


class _DeniedError(_RefusedError):
    """Some switches deny a path this way, and some a login."""


class Connection:
    def __init__(
        self,
        target: Target,
        settings: SwitchSettings,
        interval: float,
        on_update: Callable[[Notification], None],
    ) -> None:
        self._interval, self._on_update = interval, on_update
        self._suppress = settings.suppress_redundant
        self._metadata, self._channel = _login(settings), _channel(target, settings)
        self._stub = gnmi_pb2_grpc.gNMIStub(self._channel)
        self._readers: list[asyncio.Task[None]] = []
        self._messages = 0
        self._is_logged_in = False

    async def subscribe(self, wanted: Sequence[Subscription]) -> list[str]:
        """Subscribe and wait for the first sample. Return the paths that the switch refused."""
        accepted: list[Subscription] = []
        rejection = None
        for origin in dict.fromkeys(each.origin for each in wanted):  # Few switches mix them.
            group = [each for each in wanted if each.origin == origin]
            for encoding in _ENCODINGS:
                try:
                    accepted += await self._subscribe_group(group, encoding)
                    break
                except _RefusedError as error:
                    rejection = rejection or error
        if not accepted:
            raise SourceError(f"it refuses every path ({rejection})")
        return [each.path for each in wanted if each not in accepted]

    async def follow(self, seconds: float) -> None:
        """Wait this many seconds, or raise as soon as a stream ends."""
        done, _ = await asyncio.wait(self._readers, timeout=seconds, return_when="FIRST_COMPLETED")
        for reader in done:
            reader.result()

    async def close(self) -> None:
        await cancel(*self._readers)
        await self._channel.close()

    async def _subscribe_group(
        self, group: list[Subscription], encoding: str
    ) -> list[Subscription]:
        """Subscribe to the paths. One unknown path fails them all, so then each is tried alone."""
        with suppress(_RefusedError):
            await self._start(group, encoding)
            return group
        accepted, rejection = [], None
        for each in group:
            try:
                await self._start([each], encoding)
                await cancel(self._readers.pop())  # Switches allow only a few streams.
                accepted.append(each)
            except _RefusedError as error:
                # Each try is a login, and many failed ones would lock the account.
                if isinstance(error, _DeniedError) and not self._is_logged_in:
                    raise SourceError(
                        "it denied permission: check username, the password and the user's role"
                    ) from None
                rejection = error
        if rejection and not accepted:
            raise rejection
        await self._start(accepted, encoding)
        return accepted

    async def _start(self, paths: list[Subscription], encoding: str) -> None:
        synced: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        reader = asyncio.create_task(self._read(self._request(paths, encoding), synced))
        self._readers.append(reader)
        for seconds in _FIRST_SAMPLE_WAITS:
            before = self._messages
            await asyncio.wait([reader, synced], timeout=seconds, return_when="FIRST_COMPLETED")
            if reader.done() or synced.done() or self._messages == before:
                break
        if reader.done():
            self._readers.pop().result()
        self._is_logged_in = True

    async def _read(self, request: Any, synced: asyncio.Future[None]) -> None:
        call = self._stub.Subscribe(metadata=self._metadata)
        try:
            # The read reports the error.
            with suppress(asyncio.InvalidStateError, grpc.aio.AioRpcError):
                await call.write(request)
            async for reply in call:
                self._messages += 1
                if reply.HasField("update"):
                    self._on_update(parse_notification(reply.update))
                elif reply.sync_response and not synced.done():
                    synced.set_result(None)
        except grpc.aio.AioRpcError as error:
            raise _source_error(error) from None
        finally:
            call.cancel()
        raise _RefusedError("it ended the subscription")

    def _request(self, paths: list[Subscription], encoding: str) -> Any:
        request = gnmi_pb2.SubscribeRequest(subscribe={"mode": "STREAM", "encoding": encoding})
        if is_database := paths[0].origin.endswith("_DB"):
            request.subscribe.prefix.target = paths[0].origin
        for each in paths:
            seconds = max(self._interval, SLOW_INTERVAL) if each.slow else self._interval
            elements = [{"name": name, "key": keys} for name, keys in each.elements]
            request.subscribe.subscription.add(
                path={"origin": "" if is_database else each.origin, "elem": elements},
                mode="SAMPLE",
                sample_interval=round(seconds * 1e9),
                # The slow paths are always sent, and show that the switch is alive.
                suppress_redundant=self._suppress and not each.slow,
            )
        return request


class Session:
    """Gets and sets single paths. A path is a list of elements, so a key may hold any text."""

    def __init__(self, target: Target, settings: ConnectionSettings, timeout: float) -> None:
        self.target, self._origin = target, settings.origin
        self._options = {"metadata": _login(settings), "timeout": timeout}
        self._channel = _channel(target, settings)
        self._stub = gnmi_pb2_grpc.gNMIStub(self._channel)

    async def get(self, path: list[Element], optional: bool = False) -> dict[str, Any]:
        """Return the leaves at a path. The switch need not implement an `optional` one."""
        for encoding in (*_ENCODINGS[1:], _ENCODINGS[0]):  # Many switches keep PROTO for streams.
            request = gnmi_pb2.GetRequest(path=[self._path(path)], encoding=encoding)
            try:
                reply = await self._stub.Get(request, **self._options)
            except grpc.aio.AioRpcError as error:
                if error.code() is grpc.StatusCode.NOT_FOUND:
                    return {}
                if error.code() not in _UNSUPPORTED:
                    raise _source_error(error) from None
            else:
                updates = (
                    x for each in reply.notification for x in parse_notification(each).updates
                )
                return dict(leaf for x in updates for leaf in leaves(*x, ("name", "index", "ip")))
        if not optional:
            raise SourceError(f"it refuses a Get of /{path_text(path)}")
        return {}

    async def leaf(self, path: list[Element], optional: bool = False) -> str | None:
        found, text = await self.get(path, optional), path_text(path)
        value = found.get(text, found.get(f"{text}/{path[-1][0]}"))  # SONiC wraps it in its name.
        return None if value is None else str(value).strip()

    async def set(self, path: list[Element], value: bool) -> None:
        update = {"path": self._path(path), "val": {"json_ietf_val": json.dumps(value).encode()}}
        try:
            await self._stub.Set(gnmi_pb2.SetRequest(update=[update]), **self._options)
        except grpc.aio.AioRpcError as error:
            raise SourceError(f"the Set failed: {_source_error(error)}") from None

    async def close(self) -> None:
        await self._channel.close()

    def _path(self, path: list[Element]) -> dict[str, object]:
        return {"origin": self._origin, "elem": [{"name": x, "key": keys} for x, keys in path]}


def _login(settings: ConnectionSettings) -> list[tuple[str, str | None]]:
    password = settings.secret("password").read()
    return [("username", settings.username), ("password", password)] if password else []


def _source_error(error: grpc.aio.AioRpcError) -> SourceError:
    if error.code() is grpc.StatusCode.UNAUTHENTICATED:
        return SourceError("it refused the login: check username and the password")
    if error.code() is grpc.StatusCode.UNAVAILABLE:
        details = (error.details() or "").lower()
        reasons = (reason for words, reason in _UNAVAILABLE.items() if re.search(words, details))
        return SourceError(next(reasons, "the connection was closed"))
    is_denied = error.code() is grpc.StatusCode.PERMISSION_DENIED
    return (_DeniedError if is_denied else _RefusedError)(
        error.code().name.lower().replace("_", " ")
    )


def _channel(target: Target, settings: ConnectionSettings) -> grpc.aio.Channel:
    address = f"dns:///{target}"  # Or a switch named "unix" would be a socket's path.
    if not settings.tls:
        return grpc.aio.insecure_channel(address, _OPTIONS)
    system = ssl.get_default_verify_paths().cafile  # gRPC alone would trust only its own list.
    files = settings.ca_file or (system and Path(system)), settings.key_file, settings.cert_file
    try:
        pems = [file.read_bytes() if file else None for file in files]
    except OSError as error:
        raise SourceError(f"cannot read {error.filename}: {error.strerror}") from None
    for file, pem in zip(files, pems, strict=True):
        if pem is not None and b"-----BEGIN " not in pem:
            raise SourceError(f"{file} is not in PEM format")
    name = [("grpc.ssl_target_name_override", settings.server_name)] if settings.server_name else []
    return grpc.aio.secure_channel(address, grpc.ssl_channel_credentials(*pems), [*_OPTIONS, *name])


class Switch:
    def __init__(
        self,
        target: Target,
        settings: SwitchSettings,
        table: PathTable,
        context: CollectorContext,
        on_change: Callable[[], None],
    ) -> None:
        self.target, self._settings, self._table = target, settings, table
        self._clock, self._interval = context.clock, context.interval
        self._on_change = on_change
        self.leaves = Leaves(table)
        self.live = False
        self.error: str | None = None
        self.failing_since = self._clock()
        self.refused: list[str] = []
        self.last_update = 0.0
        self._last_message_at = time.monotonic()
        self.task = asyncio.create_task(self._keep_subscribed())

    async def _keep_subscribed(self) -> None:
        backoff = Backoff(min(_FIRST_BACKOFF, self._interval), _MAX_BACKOFF, jitter=0.5)
        while True:
            began = time.monotonic()
            try:
                await self._subscribe()
            except FabwatchError as error:
                self.error = str(error)
            except Exception as error:  # A bug must not stop this switch's retries, or the others.
                if not self.error:
                    log.exception("%s: unexpected failure", self.target)
                self.error = f"unexpected failure: {type(error).__name__}"
            if self.live and time.monotonic() - began > _MAX_BACKOFF:
                backoff.reset()
            if self.live:
                self.live, self.failing_since = False, self._clock()
            self._on_change()
            await asyncio.sleep(backoff.next_delay())

    async def _subscribe(self) -> None:
        self.leaves = Leaves(self._table)  # Values from before the reconnection may be stale.
        wanted = self._table.subscriptions(self._settings.vendor, self._settings.origin)
        connection = Connection(self.target, self._settings, self._interval, self._on_update)
        try:
            self.refused = await connection.subscribe(wanted)
            self.live, self.error, self._last_message_at = True, None, time.monotonic()
            self._on_change()
            # A switch that loses power does not close the connection, so silence must time out.
            timeout = _SILENT_SAMPLES * max(SLOW_INTERVAL, self._interval)
            while (left := self._last_message_at + timeout - time.monotonic()) > 0:
                await connection.follow(left)
            raise SourceError(f"it has sent nothing for {duration_text(timeout)}")
        finally:
            await connection.close()

    def _on_update(self, notification: Notification) -> None:
        self.last_update, self._last_message_at = self._clock(), time.monotonic()
        self.leaves.apply(notification, self.last_update)
