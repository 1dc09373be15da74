"""A real daemon, as its operators use it: commands, the token, reloading, doctor and a pair."""

import json
import signal
import subprocess
import urllib.error
import urllib.request

import pytest

from fabwatch.cli.client import Client
from fabwatch.util.errors import FabwatchError
from tests.support.adapters import Adapters, notify
from tests.support.alertmanager import Alertmanager
from tests.support.alerts import ROUTING_KEY
from tests.support.processes import Daemon, fabwatch, free_port, get, need, until
from tests.support.receivers import PagerDutyServer, Service


@pytest.fixture
def adapters(tmp_path):
    return Adapters(tmp_path, 4)


def call(url, method="GET", body=None, token=None):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(urllib.request.Request(url, data, headers, method=method)) as reply:
            return reply.status, reply.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def test_commands_act_at_once_and_outlive_a_restart(adapters, tmp_path):
    with Daemon(tmp_path, config=adapters.config()) as daemon:

        def run(*arguments):
            done = fabwatch(*arguments, "--url", daemon.url)
            return done.stdout + done.stderr

        adapters.bounce(0, 2)
        daemon.until(lambda: daemon.api("incidents"), "a flap")
        assert "Acknowledged #1: gpu01:mlx5_0" in run("ack", "#1", "--by", "ana")
        assert "Silence 1, active: incident #1" in run("silence", 1, "--for", "2h", "-m", "known")
        assert "Maintenance 2, active" in run("silence", "gpu01:mlx5_[1-2]", "--maintenance")
        adapters.train(1, 2)
        daemon.sweeps(3)
    with Daemon(tmp_path, config=adapters.config()) as daemon:
        (incident,) = daemon.api("incidents")
        assert incident["state"] == "acknowledged"
        assert incident["acknowledged"]["by"] == "ana"
        assert incident["silenced_until"] == daemon.api("silences")[-1]["ends_at"]
        assert "Came back worse: gpu01:mlx5_1 runs at 200 of 400" in run("silence", "--end", 2)
        run("silence", "--end", 1, "--by", "bo")
        ended = json.loads(get(f"{daemon.url}/api/v1/incidents/1")[1])["timeline"][-1]
        assert ended["type"] == "silence_ended"
        assert ended["by"] == "bo"
        assert "Resolved #1" in run("repaired", 1)
        assert daemon.api("incidents", "state=resolved")[0]["repair"]["state"] == "testing"
        assert "there is no unresolved incident 1" in run("ack", 1)


def test_a_repair_says_which_links_of_a_shared_incident_it_covers(adapters, tmp_path):
    with Daemon(tmp_path, config=adapters.config()) as daemon:
        daemon.sweeps(2)
        for device in range(3):
            adapters.train(device, 2)
        daemon.until(lambda: [len(x["ports"]) for x in daemon.api("incidents")] == [3], "a group")
        number = daemon.api("incidents")[0]["id"]
        command = "repaired", number, "--url", daemon.url, "--link"
        assert "is not a link of incident" in fabwatch(*command, "gpu01:mlx5_3").stderr
        assert fabwatch(*command, "gpu01:mlx5_1").stdout.splitlines()[:3] == [
            f"#{number} stays open.",
            "The repair covers gpu01:mlx5_1.",
            "Still faulty: gpu01:mlx5_0, gpu01:mlx5_2.",
        ]


def test_writes_need_the_token_and_bad_ones_are_explained(adapters, tmp_path):
    with Daemon(tmp_path, config=adapters.config(state_dir="state")) as daemon:
        file, url = tmp_path / "state/token", f"{daemon.url}/api/v1/silences"
        token, good = file.read_text().strip(), {"nodes": ["gpu*"], "duration": "1h"}
        assert file.stat().st_mode & 0o077 == 0
        assert token not in daemon.log
        assert [call(url, "POST", good, x)[0] for x in (None, "wrong", "é", token)] == [401] * 3 + [
            201
        ]
        assert call(f"{url}/1", "DELETE")[0] == 401
        for body, status, words in [
            (b"{", 400, "JSON object"),
            (b" " * 300_000, 413, "Too Large"),
            ({"duration": "1h"}, 400, "say what to silence"),
            ({"nodes": ["gpu01"]}, 400, "every silence expires"),
            (good | {"duration": "soon"}, 400, "duration"),
            (good | {"duration": "91d"}, 400, "90 days"),
            (good | {"node": "x"}, 400, "did you mean 'nodes'"),
            (good | {"nodes": ["gpu02"]}, 404, "no known node"),
            (good | {"nodes": ["gpu[1-999999]"]}, 400, "more than"),
            (good | {"incident": 7}, 404, "no incident 7"),
            (good | {"maintenance": True, "kinds": ["flap"]}, 400, "takes nodes"),
            ({"kinds": ["flap"], "ends_at": "2001-01-01T00:00Z"}, 400, "future"),
            (good | {"starts_at": "2001-01-01T00:00Z"}, 400, "future"),
            (good | {"starts_at": "25:00"}, 400, "or 2h from now, got '25:00'"),
        ]:
            answer = call(url, "POST", body, token)
            assert answer[0] == status, answer
            assert words in json.loads(answer[1])["error"], answer
        assert len(daemon.api("silences")) == 1
        refused = fabwatch("silence", "gpu01", "--url", daemon.url)
        assert refused.returncode == 1
        assert "FABWATCH_TOKEN" in refused.stderr
        assert (
            fabwatch("silence", "gpu01", "--url", daemon.url, "--token-file", file).returncode == 0
        )


def test_a_second_daemon_on_the_same_folder_is_refused(adapters, tmp_path):
    with Daemon(tmp_path, config=adapters.config()):
        second = fabwatch("run", "--config", tmp_path / "fabwatch.toml", "--listen", "127.0.0.1:0")
    assert second.returncode == 1
    assert "another fabwatch is using" in second.stderr


def test_tls(adapters, tmp_path, monkeypatch):
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    files = "-keyout key.pem -out cert.pem -addext subjectAltName=IP:127.0.0.1"
    argv = [need("openssl", "openssl"), *request.split(), *files.split()]
    subprocess.run(argv, cwd=tmp_path, check=True, capture_output=True)
    config = adapters.config('[access]\ntls_cert = "cert.pem"\ntls_key = "key.pem"\n')
    daemon = Daemon(tmp_path, config=config)
    try:
        url = daemon.address()
        assert url.startswith("https:")
        with pytest.raises(FabwatchError, match=r"certificate is not trusted.*SSL_CERT_FILE"):
            Client(url).get("health", "version")
        with pytest.raises(FabwatchError, match="use https://"):
            Client(url.replace("https:", "http:")).get("health", "version")
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert.pem"))
        assert fabwatch("status", "--url", url).returncode == 0
    finally:
        daemon.stop()


def test_sighup_reloads_and_a_bad_config_leaves_the_old_in_force(adapters, tmp_path):
    with Service() as first, Service() as second:
        config = adapters.config(notify(first))
        with Daemon(tmp_path, config=config) as daemon:

            def reload(config, words):
                before = daemon.log.count(words)
                (tmp_path / "fabwatch.toml").write_text(config)
                daemon.process.send_signal(signal.SIGHUP)
                daemon.until(lambda: daemon.log.count(words) > before, words)

            def sent():
                health = json.loads(get(f"{daemon.url}/api/v1/health")[1])
                return [each["sent"] for each in health["receivers"]]

            adapters.bounce(0)
            daemon.until(lambda: daemon.api("incidents"), "one bounce")
            for bad in ("intervl = 1", adapters.config(topology="missing.csv")):
                reload(bad, "Keeping the old config")
            adapters.train(1, 2)
            # Until the daemon has the reply, a reload would send it again.
            daemon.until(lambda: sent() == [1], "an alert by the old config")

            more = notify(first) + notify(second, more='name = "new"\n')
            reload(adapters.config(more, state_dir="elsewhere"), "Reloaded the config")
            assert "state_dir takes effect only at a restart" in daemon.log
            daemon.until(lambda: sent() == [1, 1], "the new receiver to hear of what stands")
            adapters.bounce(0)
            daemon.until(lambda: sent() == [2, 2], "the flap")
    for server in (first, second):
        told = [(body["incident"]["id"], body["incident"]["kind"]) for body in server.bodies]
        assert told == [(2, "degraded"), (1, "flap")]


def test_doctor_says_what_it_sees_and_tests_the_receivers(adapters, tmp_path):
    with Service() as hook:
        dead = f'[[notify]]\ntype = "slack"\nurl = "http://127.0.0.1:{free_port()}/secret"\n'
        (tmp_path / "c.toml").write_text(adapters.config(notify(hook) + dead, state_dir="state"))
        quiet = fabwatch("doctor", "--config", tmp_path / "c.toml")
        assert quiet.returncode == 0
        assert hook.bodies == []
        assert "of 4 ports, this sweep read downs on 4, errors on 0, raw BER on 0" in quiet.stdout
        done = fabwatch("doctor", "--config", tmp_path / "c.toml", "--notify", "--json")
    statuses = {each["name"]: each["status"] for each in json.loads(done.stdout)["checks"]}
    assert statuses.items() >= {"sysfs": "ok", "webhook": "ok", "slack": "failed"}.items()
    assert done.returncode == 1
    assert hook.bodies[0]["event"] == "test"
    assert "secret" not in done.stdout
    assert not (tmp_path / "state").exists()


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ('url = "http://127.0.0.1:9"\nnodes = ["*", "lief*"]', "this sweep matches 'lief*'"),
        ('url = "http://127.0.0.1:9"\nnodes = "leaf*"', "a list, as in nodes = [...]"),
        ('url = "127.0.0.1:9"', "notify[1]: url must hold an address"),
    ],
    ids=["matches nothing", "no list", "no scheme"],
)
def test_doctor_names_a_receivers_mistake(adapters, tmp_path, keys, said):
    config = adapters.config(f'[[notify]]\ntype = "webhook"\n{keys}\n', state_dir="state")
    (tmp_path / "c.toml").write_text(config)
    done = fabwatch("doctor", "--config", tmp_path / "c.toml")
    assert said in done.stdout + done.stderr
    assert "matches '*'" not in done.stdout


def test_a_pair_gives_one_page_and_still_does_when_one_dies(adapters, tmp_path):
    folders = [tmp_path / name for name in "ab"]
    with Alertmanager(tmp_path) as manager, PagerDutyServer() as pager:
        receivers = notify(manager, "alertmanager", 'repeat_every = "2s"\n')
        receivers += notify(pager, "pagerduty", f'routing_key = "{ROUTING_KEY}"\n')
        config = adapters.config(receivers, state_dir="state")
        for folder in folders:
            folder.mkdir()
        with Daemon(folders[0], config=config) as one:
            adapters.bounce(3)  # So that the two number their incidents differently.
            one.until(lambda: one.api("incidents"), "a bounce")
            with Daemon(folders[1], config=config) as other:
                adapters.bounce(0, 2)
                until(lambda: len(pager.bodies) == 2 and manager.pages(), "both daemons' alerts")
                one.process.kill()
                (firing,) = manager.firing()
                lapses_at = firing["endsAt"]
                until(lambda: manager.firing()[0]["updatedAt"] > lapses_at, "the other's repeats")
                assert len(manager.pages()) == 1
                assert manager.pages("resolved") == []
                assert pager.pages == 1
                adapters.train(1, 2)
                other.until(lambda: len(manager.pages()) == pager.pages == 2, "a page for the next")
                assert get(f"{other.url}/healthz")[0] == 200
