import asyncio
import hashlib
import hmac
import os
import re
import ssl
import subprocess
import time
import tomllib
import traceback
from email.utils import formatdate
from pathlib import Path

import pytest
from pydantic import ValidationError
from yarl import URL

from fabwatch.delivery.dispatcher import send_test
from fabwatch.util.errors import InputError
from fabwatch_exporters.receivers.base import DeliveryError
from fabwatch_exporters.receivers.endpoint import proxy_for
from fabwatch_exporters.receivers.pagerduty import PagerDutySettings
from tests.support.alerts import ROUTING_KEY, alert, life, receiver, send, settings, slow_link
from tests.support.processes import need
from tests.support.receivers import CHATS, HANG, PagerDutyServer, Service

TYPES = ["webhook", "pagerduty", "alertmanager", *CHATS]
UNUSED = "http://127.0.0.1/secret-path"  # Nothing is sent to it.


def failure(url, type="webhook", **keys):
    with pytest.raises(DeliveryError) as caught:
        send(receiver(type, url, **keys), alert(slow_link()))
    assert "secret" not in "".join(traceback.format_exception(caught.value, limit=0))
    return caught.value


@pytest.mark.parametrize("type", TYPES)
def test_only_a_refusal_of_the_message_lets_later_alerts_pass(type):
    retried = {x: x not in (400, 413) for x in (500, 503, 408, 429, 400, 413, 401, 403, 404, 302)}
    with Service([(x, {"Location": "/secret"}, "no /secret-path here") for x in retried]) as server:
        assert {x: failure(server.url, type).retry for x in retried} == retried
    assert server.attempts == len(retried)


def test_a_server_that_hangs_or_has_gone_is_retried():
    with Service([HANG]) as server:
        hung = failure(server.url, timeout="50ms")
    gone = failure(server.url)
    assert str(hung) == "no answer in 0.05 s"
    assert hung.retry is True
    assert str(gone) == "cannot reach the receiver: Connection refused"
    assert gone.retry is True


@pytest.mark.parametrize(
    ("header", "wait"),
    [("7", 7), ("0", 0), ("1.5", 1.5), ("9" * 30, 3600), (formatdate(0, usegmt=True), 0)]
    + [(nonsense, None) for nonsense in ("-1", "nan", "soon", "")],
)
def test_retry_after_is_read(header, wait):
    with Service([(429, {"Retry-After": header})]) as server:
        assert failure(server.url).wait == wait


def test_retry_after_may_be_a_date():
    with Service([(503, {"Retry-After": formatdate(time.time() + 900, usegmt=True)})]) as server:
        assert 700 < failure(server.url).wait <= 900


def test_a_signed_address_is_sent_as_written(tmp_path):
    query = "?sp=%2Ftriggers%2Fmanual%2Frun&sig=a%2Bb"
    with CHATS["teams"]() as server:
        (tmp_path / "url").write_text(f"\ufeff{server.url}{query}\r\n")
        send(settings("teams", tmp_path, url_file="url").build(), alert(slow_link()))
    assert server.requests[0].path == f"/secret-path{query}"


@pytest.fixture
def tls(tmp_path):
    argv = "req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -keyout key -out cert"
    argv += " -subj /CN=lab -addext subjectAltName=IP:127.0.0.1,DNS:hooks.invalid"
    openssl = need("openssl", "openssl")
    subprocess.run([openssl, *argv.split()], cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    return tls


def test_a_private_authority_is_trusted_only_if_named(tmp_path, tls):
    with Service(tls=tls) as server:
        assert "ca_file" in str(failure(server.url))
        send(receiver("webhook", server.url, ca_file=str(tmp_path / "cert")), alert(slow_link()))
    assert len(server.bodies) == 1


@pytest.fixture
def environment(monkeypatch):
    for name in [each for each in os.environ if each.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    return monkeypatch.setenv


@pytest.mark.parametrize("type", TYPES)
def test_alerts_go_through_the_sites_proxy_without_netrc(type, environment, tmp_path):
    (tmp_path / "netrc").write_text("default login me password secret")
    environment("NETRC", str(tmp_path / "netrc"))
    with Service() as proxy:
        environment("HTTP_PROXY", f"127.0.0.1:{proxy.server_port}")
        send(receiver(type, "http://hooks.invalid/path"), alert(slow_link()))
    (request,) = proxy.requests
    assert request.path.startswith("http://hooks.invalid/path")
    assert "Authorization" not in request.headers


def test_https_is_tunnelled_and_only_the_proxy_sees_its_password(environment, tmp_path, tls):
    url, keys = "https://hooks.invalid/secret-path", {"ca_file": str(tmp_path / "cert")}
    with Service() as proxy, Service(tls=tls) as proxy.tunnel_to:
        environment("https_proxy", f"http://me:secret@127.0.0.1:{proxy.server_port}")
        send(receiver("webhook", url, **keys), alert(slow_link()))
        proxy.outage = 407
        refused = failure(url, **keys)
    assert str(refused) == "the proxy answered HTTP 407"
    assert refused.retry is True
    assert str(failure(url, **keys)) == "cannot reach the proxy: Connection refused"
    assert proxy.requests[0].path == "hooks.invalid:443"
    assert proxy.requests[0].headers["Proxy-Authorization"] == "Basic bWU6c2VjcmV0"
    (request,) = proxy.tunnel_to.requests
    assert "Proxy-Authorization" not in request.headers


@pytest.mark.parametrize(
    ("host", "setting", "proxy"),
    [
        ("hooks.example.org", None, "http://site:3128"),
        ("hooks.example.org", "none", None),
        ("chat.corp.example", None, None),
        ("alertmanager:9093", None, None),
        ("10.1.2.3", None, None),
        ("[::1]", None, None),
        ("127.0.0.1", "http://own:8080", "http://own:8080"),
    ],
)
def test_the_clusters_own_hosts_are_not_proxied(environment, host, setting, proxy):
    environment("HTTP_PROXY", "http://site:3128")
    environment("NO_PROXY", ".corp.example")
    assert proxy_for(URL(f"http://{host}/"), setting) == (proxy and URL(proxy))


@pytest.mark.parametrize("page", ["http://mgmt01:10490", "https://fabwatch.example.org"])
@pytest.mark.parametrize("type", CHATS)
async def test_real_and_test_alerts_arrive_with_their_link(type, page):
    with CHATS[type]() as server:
        chat = receiver(type, server.url)
        await send_test(chat, "east", page)
        await asyncio.to_thread(send, chat, alert(slow_link(), url=f"{page}/#/incident/1"))
    assert [f"{page}/#/" in each.raw.decode() for each in server.requests] == [True, True]
    assert all(part in server.texts[0] for part in ("Where: ", "Cost: ", "Action: "))


def test_the_webhook_signs_the_time_and_the_exact_body(monkeypatch):
    monkeypatch.setenv("HOOK_KEY", "secret key\n")
    sent, before = alert(slow_link()), int(time.time())
    with Service() as server:
        send(receiver("webhook", server.url, secret_env="HOOK_KEY"), sent)
        send(receiver("webhook", server.url), sent)
    signed, unsigned = server.requests
    stamp = signed.headers["X-Fabwatch-Timestamp"]
    expected = hmac.new(b"secret key", f"{stamp}.".encode() + signed.raw, hashlib.sha256)
    assert signed.headers["X-Fabwatch-Signature"] == f"sha256={expected.hexdigest()}"
    assert before <= int(stamp) <= time.time()
    assert "X-Fabwatch-Signature" not in unsigned.headers
    assert unsigned.headers["X-Fabwatch-Event-Id"] == sent.id
    assert server.bodies == [sent.to_json()] * 2


def examples(language):
    manual = (Path(__file__).parents[2] / "docs" / "alerts.md").read_text()
    return re.findall(f"```{language}\n(.*?)```", manual, re.DOTALL)


def test_the_manual_verifies_a_signature(monkeypatch):
    exec(examples("python")[0], names := {})
    monkeypatch.setenv("HOOK_KEY", "key")
    with Service() as server:
        send(receiver("webhook", server.url, secret_env="HOOK_KEY"), alert(slow_link()))
    (request,) = server.requests
    assert names["is_genuine"](b"key", request.headers, request.raw)
    assert not names["is_genuine"](b"key", request.headers, request.raw + b" ")
    assert not names["is_genuine"](b"key", {}, request.raw)


def test_the_manual_has_valid_sections():
    sections = [x for text in examples("toml") for x in tomllib.loads(text).get("notify", [])]
    assert {settings(**section).type for section in sections} >= {"slack", "alertmanager"}


@pytest.mark.slow
def test_a_pair_of_daemons_pages_once_through_pagerduty():
    warning, critical, resolved = life()
    with PagerDutyServer() as server:
        one, other = (receiver("pagerduty", server.url) for _ in range(2))
        send(one, alert(warning))
        send(other, alert(warning | {"id": 77}))
        send(one, alert(critical, "escalated"))
        assert server.pages == 1
        assert server.open == {warning["key"]: "triggered"}
        send(one, alert(critical | {"state": "acknowledged"}, "acknowledged"))
        assert server.open == {warning["key"]: "acknowledged"}
        send(other, alert(resolved | {"id": 77}, "resolved"))
        assert server.open == {}
    payload = server.bodies[0]["payload"]
    assert payload["severity"] == "warning"
    assert payload["component"] == "h1:mlx5_0 ↔ l0:1"
    assert warning["summary"] in payload["summary"]
    assert f"Action: {warning['action']}" in payload["custom_details"]["message"]
    assert server.bodies[0]["routing_key"] == ROUTING_KEY


def test_pagerduty_needs_no_address():
    assert str(settings("pagerduty").address()) == "https://events.pagerduty.com/v2/enqueue"


@pytest.mark.parametrize(
    ("type", "keys", "words"),
    [
        ("slack", {}, "one of url, url_file and url_env"),
        ("slack", {"url": UNUSED, "url_env": "A"}, "one of"),
        ("slack", {"url": "hooks.example.org/secret"}, "starts with http://"),
        ("slack", {"url": "http://127.0.0.1:secret/"}, "starts with http://"),
        ("slack", {"url": f"{UNUSED}\nmore"}, "one line"),
        ("slack", {"url": [UNUSED]}, "valid string"),
        ("slack", {"uri": UNUSED}, "did you mean 'url'"),
        ("slack", {"url_env": UNUSED}, "name of an environment variable"),
        ("slack", {"url_file": UNUSED}, "path of a file"),
        ("slack", {"url_env": "NO_SUCH_NAME"}, "the variable that url_env names is unset or empty"),
        ("pagerduty", {"routing_key_env": ROUTING_KEY}, "that routing_key_env names is unset"),
        ("pagerduty", {"routing_key_env": ROUTING_KEY.upper()}, "that routing_key_env names"),
        ("pagerduty", {"routing_key_file": ROUTING_KEY}, "routing_key_file .*/…: No such file"),
        ("webhook", {"url": UNUSED, "secret_file": "secret+9/key"}, "/…: No such file"),
        ("mqtt", {"url": "mqtt://a", "username": "a", "password_file": "secret7"}, "/…: No such"),
        ("slack", {"url": UNUSED, "proxy": "socks5://me:secret@a"}, "proxy must be an address"),
        ("slack", {"url_file": "missing"}, "missing: No such file"),
        ("slack", {"url": UNUSED, "ca_file": "missing"}, "ca_file .*No such file"),
        ("slack", {"url": UNUSED, "ca_file": "empty"}, "expected unencrypted PEM"),
        ("webhook", {"url": UNUSED, "secret_file": "empty"}, "is empty"),
        ("webhook", {"url": UNUSED, "secret_file": "a", "secret_env": "A"}, "only one of"),
        ("pagerduty", {"routing_key": ROUTING_KEY, "routing_key_env": "A"}, "one of"),
        ("alertmanager", {"url": UNUSED, "labels": {"key": "a"}}, "sets the label 'key' itself"),
        ("alertmanager", {"url": UNUSED, "labels": {"a-b": "c"}}, "not a valid label name"),
        ("alertmanager", {"url": "http://a:secret@127.0.0.1", "token_env": "PATH"}, "not both"),
    ],
)
def test_a_bad_setting_is_explained_and_no_secret_is_shown(tmp_path_factory, type, keys, words):
    folder = tmp_path_factory.mktemp("config")
    (folder / "empty").touch()
    with pytest.raises(InputError, match=words) as caught:
        settings(type, folder, **keys).build()
    selected = "".join(traceback.format_exception(caught.value, limit=0))
    assert "secret" not in selected.replace("secret_file", "").replace("secret_env", "")


def test_pydantic_quotes_no_secret():
    with pytest.raises(ValidationError) as caught:
        PagerDutySettings(type="pagerduty", routing_key="secret", routing_key_env="A")
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("type", TYPES)
def test_no_repr_holds_a_secret(type):
    section = settings(type, url=UNUSED)
    selected = f"{section!r} {section.model_dump_json()} {vars(section.build())}"
    assert "secret-path" not in selected
    assert ROUTING_KEY not in selected
