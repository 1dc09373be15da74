"""Idle and slow clients, and too many of them."""

import asyncio
import socket
from contextlib import ExitStack, asynccontextmanager, suppress
from urllib.parse import urlsplit

import pytest
from aiohttp import web

from fabwatch.model.address import Address
from fabwatch.web.connections import Connections
from tests.support.processes import PATIENCE
from tests.support.rig import Rig
from tests.support.stage import Stage

LARGE = bytes(range(256)) * (1 << 17)  # More than the kernel buffers.
GET = b"GET /%s HTTP/1.1\r\nHost: localhost\r\n\r\n"


@asynccontextmanager
async def serving(**limits):
    """Yields a way to connect, and an event that lets `/held` answer."""
    connections, release = Connections(**limits), asyncio.Event()

    async def answer(request):
        if request.path == "/held":
            await release.wait()
        return web.Response(body=LARGE if request.path == "/large" else b"done")

    app = web.Application(middlewares=[connections.middleware])
    app.router.add_route("*", "/{name}", answer)
    await (runner := web.AppRunner(app, shutdown_timeout=0.1)).setup()
    listening = connections.listen(runner.server, Address("127.0.0.1", 0), None)
    with ExitStack() as writers:
        async with listening as port, asyncio.timeout(PATIENCE):

            async def connect(text):
                reader, writer = await asyncio.open_connection("127.0.0.1", port)
                writers.callback(writer.close)
                writer.write(text)
                return reader, writer

            yield connect, release
        await runner.cleanup()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("start", "drip"),
    [
        pytest.param(b"", b"", id="nothing"),
        pytest.param(GET % b"a", b"", id="idle after an answer"),
        pytest.param(b"GET /a HTTP/1.1\r\n", b"x", id="slow headers"),
        pytest.param(
            b"POST /a HTTP/1.1\r\nHost: a\r\nContent-Length: 99999\r\n\r\n", b"x", id="body"
        ),
    ],
)
async def test_a_slow_client_is_closed_though_it_keeps_sending(caplog, start, drip):
    async with serving(timeout=0.2) as (connect, _):
        reader, writer = await connect(start)
        ending = asyncio.create_task(reader.read())
        while not (await asyncio.wait([ending], timeout=0.05))[0]:
            writer.write(drip)
        with suppress(ConnectionError):
            assert (b"200 OK" in ending.result()) == (start == GET % b"a")
    assert not [each for each in caplog.records if each.levelname == "ERROR"]


@pytest.mark.slow
async def test_a_client_that_stops_reading_is_closed_and_a_slow_answer_is_not():
    async with serving(timeout=0.3) as (connect, release):
        held, _ = await connect(GET % b"held")
        stalled, _ = await connect(GET % b"large")
        await stalled.readline()
        for _ in range(2):
            await (await connect(b""))[0].read()  # A whole timeout passes.
        release.set()
        assert (await held.read()).endswith(b"done")
        assert len(await stalled.read()) < len(LARGE)


@pytest.mark.slow
async def test_a_large_answer_arrives_whole():
    async with serving() as (connect, _):
        reader, _ = await connect(GET % b"large" + GET % b"a")
        assert b"Content-Length: %d" % len(LARGE) in await reader.readuntil(b"\r\n\r\n")
        assert await reader.readexactly(len(LARGE)) == LARGE
        assert await reader.readline() == b"HTTP/1.1 200 OK\r\n"


@pytest.mark.slow
async def test_real_clients_beyond_the_limit_wait_their_turn():
    async with serving(max_connections=4) as (connect, release):
        clients = [await connect(GET % b"held") for _ in range(10)]
        release.set()
        assert {await reader.readline() for reader, _ in clients} == {b"HTTP/1.1 200 OK\r\n"}


@pytest.mark.slow
async def test_idle_clients_make_room_for_a_real_one_and_leave_files_free(monkeypatch, caplog):
    monkeypatch.setattr("resource.getrlimit", lambda _: (16, 16))
    async with serving(timeout=2 * PATIENCE) as (connect, _):
        idle = [await connect(b"") for _ in range(6)]
        reader, _ = await connect(GET % b"a")
        assert await reader.readline() == b"HTTP/1.1 200 OK\r\n"
        assert [await each.read() for each, _ in idle[:3]] == [b""] * 3
    assert caplog.text.count("4 connections are open") == 1


def test_what_is_not_http_leaves_no_traceback(tmp_path, caplog):
    zipped = b"Host: localhost\r\nContent-Encoding: gzip\r\nContent-Length: 12\r\n\r\nnot a gzip.."
    with Stage(tmp_path, Rig().step().snapshot) as stage:
        for text in (b"hello\r\n\r\n", b"GET /healthz HTTP/1.1\r\n" + zipped):
            with socket.create_connection(("127.0.0.1", urlsplit(stage.url).port)) as client:
                client.sendall(text)
                assert b" 400 " in client.recv(100)
    assert "Traceback" not in caplog.text
