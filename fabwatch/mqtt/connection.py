"""Connects to an MQTT broker, and reconnects with backoff."""

import asyncio
import functools
import logging
import secrets
import ssl
import threading
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self, TypeVar

from fabwatch.mqtt.settings import BrokerSettings
from fabwatch.util.errors import FabwatchError, InputError
from fabwatch.util.net import explain_error
from fabwatch.util.tasks import Backoff

if TYPE_CHECKING:
    import asyncio_mqtt

_Result = TypeVar("_Result")

_KEEPALIVE = 15  # Seconds. A broker that hangs is noticed in twice this.
_MAX_UNREAD = 50_000
_REFUSED = 0x80


class BrokerError(FabwatchError):
    """There is no working connection to the broker."""


class Connection:
    """One connection, which never reconnects. Every failure is a BrokerError.

    It uses private parts of asyncio-mqtt, which is pinned to its final release. The public API
    cannot notice a lost connection while idle, or abandon a broker that does not answer.
    """

    def __init__(self, client: "asyncio_mqtt.Client") -> None:
        self._client = client
        self._paho: Any = client._client
        self._ended = client._disconnected
        for future in (client._connected, self._ended):  # Else asyncio logs their exceptions.
            future.add_done_callback(lambda done: done.cancelled() or done.exception())

    @classmethod
    async def open(cls, broker: BrokerSettings, will: tuple[str, bytes] | None = None) -> Self:
        library, (host, port) = _library(), broker.address
        try:
            password, tls = broker.credentials()
        except InputError as error:
            raise BrokerError(str(error)) from None
        client = library.Client(
            host,
            client_id=f"fabwatch{secrets.token_hex(7)}",  # Two with one id would evict each other.
            username=broker.username,
            password=password,
            tls_context=tls,
            will=will and library.Will(*will, qos=1),
        )
        connection = cls(client)
        try:
            await connection._connect(host, port)
        except BaseException:
            connection.abort()
            raise
        return connection

    async def publish(self, topic: str, payload: bytes) -> None:
        """Publish a message, and wait until the broker acknowledges it."""
        await self.run_until_lost(
            self._client.publish(topic, payload, qos=1, timeout=2 * _KEEPALIVE)
        )

    async def listen(
        self,
        filters: Sequence[str],
        subscribed: Callable[[], None],
        receive: Callable[[str, bytes], None],
    ) -> None:
        """Subscribe, and pass each message to `receive` until the connection is lost."""

        async def read() -> None:
            async with self._client.messages(queue_maxsize=_MAX_UNREAD) as messages:
                if _REFUSED in await self._client.subscribe([(each, 1) for each in filters]):
                    raise BrokerError("the broker refused the subscription: check its access rules")
                subscribed()
                async for message in messages:
                    assert isinstance(message.payload, bytes)
                    receive(message.topic.value, message.payload)

        await self.run_until_lost(read())

    async def run_until_lost(self, work: Coroutine[Any, Any, _Result]) -> _Result:
        task = asyncio.create_task(work)
        task.add_done_callback(lambda done: done.cancelled() or done.exception())
        try:
            await _first(task, self._ended)
            if task.done():
                return task.result()
            raise BrokerError(_reason(self._ended.exception()))
        except _library().MqttError as error:
            raise BrokerError(_reason(error)) from None
        finally:
            task.cancel()

    @property
    def is_lost(self) -> bool:
        return self._ended.done()

    async def close(self) -> None:
        """Disconnect cleanly, so that the broker does not publish the will."""
        try:
            with suppress(BrokerError):
                await self.run_until_lost(self._client.disconnect(timeout=1))
        finally:
            self.abort()

    def abort(self) -> None:
        if self._paho.on_socket_open:  # Otherwise the connecting thread still owns the socket.
            self._paho._sock_close()
        self._end()

    def _end(self, *_: object) -> None:
        if not self._ended.done():
            self._ended.set_result(None)

    async def _connect(self, host: str, port: int) -> None:
        # The library's own connect() holds up the program's exit while a broker hangs, and
        # touches the event loop from another thread.
        paho, loop = self._paho, asyncio.get_running_loop()
        hooks = paho.on_socket_open, paho.on_socket_register_write
        closers = paho.on_socket_close, paho.on_socket_unregister_write
        paho.on_socket_open = paho.on_socket_register_write = None
        paho.on_socket_close = paho.on_socket_unregister_write = None
        connected: Future[None] = Future()
        connected.set_running_or_notify_cancel()

        def connect() -> None:
            try:
                paho.connect(host, port, _KEEPALIVE)
                connected.set_result(None)
            except Exception as error:
                paho._sock_close()
                connected.set_exception(error)

        threading.Thread(target=connect, daemon=True).start()
        try:
            await asyncio.wrap_future(connected)
        except asyncio.CancelledError:
            connected.add_done_callback(lambda _: paho._sock_close())
            raise
        except (OSError, ValueError) as error:
            raise BrokerError(_reason(error)) from None
        if not (socket := paho.socket()):
            raise BrokerError(_reason(None))
        paho.on_socket_open, paho.on_socket_register_write = hooks
        paho.on_socket_close, paho.on_socket_unregister_write = closers
        paho.on_disconnect = self._end  # The library ignores one before CONNACK.
        paho.on_socket_open(paho, None, socket)
        loop.add_reader(socket.fileno(), self._read, socket)
        paho._registered_write = False
        paho.loop_write()
        answer = self._client._connected
        await _first(answer, self._ended, seconds=_KEEPALIVE)
        if not answer.done():
            raise BrokerError(_reason(self._ended.exception() if self.is_lost else TimeoutError()))
        if answer.exception():
            raise BrokerError("the broker refused the connection: check the username and password")

    def _read(self, socket: Any) -> None:
        """Read every waiting packet. One TLS record can hold several, but wakes the loop once."""
        try:
            self._paho.loop_read()
            while isinstance(socket, ssl.SSLSocket) and not self.is_lost and socket.pending():
                self._paho.loop_read()
        except Exception as error:  # From TLS, or from a server that does not speak MQTT.
            if not self._ended.done():
                self._ended.set_exception(error)
            self.abort()


def max_backoff(interval: float) -> float:
    """Return the longest wait, in seconds, between two attempts to connect."""
    return min(max(2 * interval, 1), 30)


async def keep_connected(
    broker: BrokerSettings,
    interval: float,
    work: Callable[[Connection], Awaitable[None]],
    failed: Callable[[BrokerError], None],
    will: tuple[str, bytes] | None = None,
) -> None:
    """Run `work` on one connection after another, until it returns."""
    loop, longest = asyncio.get_running_loop(), max_backoff(interval)
    backoff = Backoff(longest / 8, longest, jitter=0.75)
    while True:
        try:
            connection = await Connection.open(broker, will)
            opened = loop.time()
            try:
                await work(connection)
                return await connection.close()
            finally:
                connection.abort()
                if loop.time() - opened > longest:
                    backoff.reset()
        except BrokerError as error:
            failed(error)
        await asyncio.sleep(backoff.next_delay())


async def _first(*futures: asyncio.Future[Any], seconds: float | None = None) -> None:
    await asyncio.wait(futures, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)


@functools.cache
def _library() -> Any:
    # The library logs its new name on import, and failures that we report ourselves.
    logging.getLogger("mqtt").disabled = True
    import asyncio_mqtt

    return asyncio_mqtt


def _reason(error: BaseException | None) -> str:
    if isinstance(error, TimeoutError) or "timed out" in str(error):
        return "no answer from the broker"
    if isinstance(error, ssl.SSLError) or (isinstance(error, OSError) and error.errno):
        hint = "check the port, and whether the broker wants a cert_file"
        return f"cannot reach the broker: {explain_error(error, tls_hint=hint)}"
    return "the broker closed the connection"
