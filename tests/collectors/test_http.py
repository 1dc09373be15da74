import asyncio
import ssl
import subprocess

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from fabwatch.collectors.http import HttpClient
from fabwatch.util.errors import SourceError
from tests.support.processes import free_port, need


async def answer(request):
    if request.path == "/moved":
        raise web.HTTPFound("/")
    if request.path == "/elsewhere":
        raise web.HTTPTemporaryRedirect("/echo")
    if request.path == "/echo":
        return web.Response(text=f"{request.method} {request.content_type} {await request.text()}")
    if request.path == "/slow":
        await asyncio.Event().wait()
    return web.Response(body=b"x" * 100)


def server():
    app = web.Application()
    app.router.add_route("*", "/{path:.*}", answer)
    return Server(app)


async def get(url, seconds=30, **options):
    client = HttpClient("the server", seconds, **options)
    try:
        return await client.get(str(url))
    finally:
        await client.close()


@pytest.mark.parametrize(
    ("path", "options", "message"),
    [
        ("/moved", {}, "the server answered HTTP 302"),
        ("/slow", {"seconds": 0.05}, "no answer from the server in 0.05 s"),
        ("/", {"max_bytes": 99}, "more than 99 bytes"),
    ],
)
async def test_a_bad_answer_is_an_error(path, options, message):
    async with server() as running:
        with pytest.raises(SourceError, match=message):
            await get(running.make_url(path), **options)


async def test_a_write_is_json_and_follows_no_redirect():
    client, patch = HttpClient("the server", 30), {"Content-Type": "application/merge-patch+json"}
    async with server() as running:
        url = str(running.make_url("/echo"))
        assert await client.send("PUT", url, {"a": None}) == b'PUT application/json {"a": null}'
        patched = await client.send("PATCH", url, [], headers=patch)
        assert patched == b"PATCH application/merge-patch+json []"
        with pytest.raises(SourceError, match="answered HTTP 307"):
            await client.send("PUT", str(running.make_url("/elsewhere")), {})
        await client.close()


async def test_an_error_does_not_quote_the_address():
    with pytest.raises(SourceError, match=r"^cannot read from the server: Connection refused$"):
        await get(f"http://user:secret@127.0.0.1:{free_port()}/")


async def test_a_private_authority_is_trusted_only_when_named(tmp_path):
    key, certificate = tmp_path / "key", tmp_path / "certificate"
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    argv = [need("openssl", "openssl"), *request.split(), *names]
    await asyncio.to_thread(subprocess.run, argv, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    running = server()
    await running.start_server(ssl=context)
    async with running:
        assert len(await get(running.make_url("/"), ca_file=certificate)) == 100
        with pytest.raises(SourceError, match="certificate is not trusted"):
            await get(running.make_url("/"))
