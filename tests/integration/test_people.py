"""Named users on a real daemon: their roles, their names in the log, a reload and oauth2-proxy."""

import base64
import hashlib
import http.client
import json
import signal
import sqlite3
import subprocess
from contextlib import closing, contextmanager
from urllib.parse import urlsplit

import pytest

from tests.support.adapters import Adapters
from tests.support.deployment import tool
from tests.support.processes import Daemon, fabwatch, free_port, get, until

ANA = '[[access.user]]\nname = "ana"\nrole = "operator"\ntoken_file = "ana.token"\n'
NODES = '[[access.user]]\nname = "nodes"\nrole = "viewer"\ntoken_file = "nodes.token"\n'
PROXY = '[access.proxy]\naddresses = ["127.0.0.1"]\nsecret_file = "proxy.token"\n'
EMULATOR = '[[collector]]\ntype = "emulator"\nfabric = "small"\n[[actuator]]\ntype = "emulator"\n'
JSON = {"Content-Type": "application/json"}


@pytest.fixture
def adapters(tmp_path):
    for name in ("ana", "nodes", "proxy"):
        (tmp_path / f"{name}.token").write_text(f"{name}-s3cret\n")
    return Adapters(tmp_path, 2)


def connect(url):
    return closing(http.client.HTTPConnection(urlsplit(url).netloc))


def call(url, route, headers, body=None):
    with connect(url) as connection:
        method, content = ("GET", None) if body is None else ("POST", json.dumps(body))
        connection.request(method, f"/api/v1/{route}", content, headers)
        reply = connection.getresponse()
        return reply.status, json.loads(reply.read())


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def flap(daemon, adapters):
    adapters.bounce(0, 2)
    viewer = bearer("nodes-s3cret")
    daemon.until(lambda: call(daemon.url, "incidents", viewer)[1]["incidents"], "a flap")


def test_each_write_is_logged_under_the_authenticated_name(adapters, tmp_path):
    with Daemon(tmp_path, config=adapters.config(ANA + NODES, state_dir="state")) as daemon:

        def run(file, *arguments):
            return fabwatch(*arguments, "--url", daemon.url, "--token-file", tmp_path / file)

        flap(daemon, adapters)
        assert call(daemon.url, "whoami", {}) == (200, {"name": None, "role": None})
        refusal = {"error": "this needs the role operator, and nodes has the role viewer"}
        assert call(daemon.url, "silences", bearer("nodes-s3cret"), {"x": 1}) == (403, refusal)
        refused = run("nodes.token", "ack", 1)
        assert refused.returncode == 1
        assert refusal["error"] in refused.stderr
        assert run("state/token", "ack", 1, "--by", "ana").returncode == 0
        for command in (["ack", 1], ["silence", 1], ["silence", "--end", 1], ["repaired", 1]):
            assert run("ana.token", *command, "--by", "nodes").returncode == 0
        timeline = call(daemon.url, "incidents/1", {})[1]["timeline"]
    assert [(x["type"], x["by"]) for x in timeline if x["by"] not in (None, "fabwatch")] == [
        ("acknowledged", "token:ana"),
        *((x, "ana") for x in ("acknowledged", "silence_added", "silence_ended", "repaired")),
    ]


@pytest.mark.usefixtures("adapters")
def test_an_action_needs_an_operator_and_forcing_one_an_admin(tmp_path):
    config = f'interval = "1s"\nstate_dir = "state"\n{EMULATOR}{ANA}{NODES}'
    with Daemon(tmp_path, config=config) as daemon:
        shared = (tmp_path / "state/token").read_text().strip()

        def ask(token, verb, **more):
            body = {"verb": verb, "target": "node001", "by": "nodes", **more}
            return call(daemon.url, "actions", bearer(token), body)

        assert ask("nodes-s3cret", "drain")[0] == 403
        refusal = {"error": "force needs the role admin, and ana has the role operator"}
        assert ask("ana-s3cret", "drain", force=True) == (403, refusal)
        assert daemon.api("actions") == []
        assert ask("ana-s3cret", "undrain", dry_run=True)[0] == 409
        assert ask(shared, "drain", force=True, by="fabwatch")[0] == 200
        assert call(daemon.url, "actions/1/forget", bearer("ana-s3cret"), {"by": "x"})[0] == 403
        admin = "--url", daemon.url, "--token-file", tmp_path / "state/token"
        assert "answers, so undrain it" in fabwatch("actions", "--forget", 1, *admin).stderr
        assert ask("ana-s3cret", "undrain")[0] == 200
        done = [(x["verb"], x["by"]) for x in daemon.api("actions")]
    assert done == [("undrain", "ana"), ("drain", "token:fabwatch")]
    with closing(sqlite3.connect(tmp_path / "state/fabwatch.db")) as database:
        rows = database.execute("SELECT record FROM events WHERE type = 'action'").fetchall()
    entries = [json.loads(record) for (record,) in rows]
    assert {(x["after"]["verb"], x["by"]) for x in entries if x["after"]["state"] == "done"} == {
        *done
    }


def test_sighup_revokes_at_once_even_if_the_rest_of_the_config_is_refused(adapters, tmp_path):
    # The proxy makes reads need a user, as they do beyond loopback.
    with Daemon(tmp_path, config=adapters.config(ANA + NODES + PROXY, state_dir="state")) as daemon:
        flap(daemon, adapters)
        check = "check", "gpu01", "--json", "--url", daemon.url, "--token-file", "nodes.token"
        assert "gpu01:mlx5_0" in fabwatch(*check, cwd=tmp_path).stdout
        with connect(daemon.url) as slow:
            headers = bearer("ana-s3cret") | {"Content-Length": "2"}
            slow.request("POST", "/api/v1/incidents/1/ack", b"{", headers)
            assert call(daemon.url, "whoami", bearer("ana-s3cret"))[1]["name"] == "ana"

            broken = adapters.config(NODES + PROXY, state_dir="state", intervl=1)
            (tmp_path / "fabwatch.toml").write_text(broken)
            (tmp_path / "nodes.token").write_text("new-s3cret")
            daemon.process.send_signal(signal.SIGHUP)
            daemon.until(lambda: "Keeping the old config" in daemon.log, "the reload")

            slow.send(b"}")
            assert slow.getresponse().status == 403
        statuses = [
            call(daemon.url, "incidents", bearer(f"{name}-s3cret"))[0]
            for name in ("ana", "nodes", "not-utf8-\xff", "new")
        ]
        assert statuses == [401, 401, 401, 200]
    assert "Reread the tokens. Users: nodes" in daemon.log
    assert "s3cret" not in daemon.log


def test_doctor_names_a_user_whose_token_cannot_be_read(adapters, tmp_path):
    (tmp_path / "fabwatch.toml").write_text(adapters.config(ANA + NODES, state_dir="state"))
    (tmp_path / "nodes.token").unlink()
    done = fabwatch("doctor", "--config", tmp_path / "fabwatch.toml")
    assert done.returncode
    assert "user nodes: cannot read token_file" in done.stderr


@contextmanager
def oauth2_proxy(folder, upstream):
    """It signs people in from a password file. The provider is required, and never contacted."""
    url, digest = f"http://127.0.0.1:{free_port()}", hashlib.sha1(b"password").digest()
    entries = (f"{name}:{{SHA}}{base64.b64encode(digest).decode()}\n" for name in ("ana", "cy"))
    (folder / "htpasswd").write_text("".join(entries))
    keys = {
        "http_address": url,
        "upstreams": upstream,
        "basic_auth_password": "proxy-s3cret",
        "htpasswd_file": "htpasswd",
        "cookie_secret": "x" * 32,
        "cookie_secure": False,
        "email_domains": "*",
        "provider": "github",
        **dict.fromkeys(("client_id", "client_secret"), "unused"),
        **dict.fromkeys(("login_url", "redeem_url", "validate_url"), f"{upstream}/unused"),
    }
    (folder / "proxy.cfg").write_text("".join(f"{x} = {json.dumps(y)}\n" for x, y in keys.items()))
    with subprocess.Popen([tool("oauth2-proxy"), "--config", "proxy.cfg"], cwd=folder) as process:
        try:
            until(lambda: process.poll() or get(f"{url}/ping")[0], "oauth2-proxy")
            yield url
        finally:
            process.kill()


def sign_in(url, name):
    with connect(url) as connection:
        form = {"Content-Type": "application/x-www-form-urlencoded"}
        connection.request("POST", "/oauth2/sign_in", f"username={name}&password=password", form)
        return {"Cookie": connection.getresponse().headers["Set-Cookie"].partition(";")[0]}


def test_single_sign_on_through_oauth2_proxy(adapters, tmp_path):
    ana_by_proxy = ANA.replace('token_file = "ana.token"\n', "")
    config = adapters.config(ana_by_proxy + NODES + PROXY, state_dir="state")
    with Daemon(tmp_path, config=config) as daemon, oauth2_proxy(tmp_path, daemon.url) as url:
        flap(daemon, adapters)
        ana, cy, claim = sign_in(url, "ana"), sign_in(url, "cy"), {"X-Forwarded-User": "ana"}
        assert call(url, "whoami", ana) == (200, {"name": "ana", "role": "operator"})
        assert "cy has no role" in call(url, "incidents", cy | claim)[1]["error"]

        ack = "incidents/1/ack"
        assert call(daemon.url, ack, claim | JSON, {})[0] == 403  # A process beside the proxy.
        assert call(url, ack, ana | {"Content-Type": "text/plain"}, {})[0] == 403  # A foreign form.
        assert not call(url, "incidents/1", ana)[1]["acknowledged"]
        assert call(url, ack, ana | JSON, {"by": "cy"})[1]["acknowledged"]["by"] == "ana"
