"""How the commands find a daemon and its token, and what they say when they cannot."""

import socket
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from fabwatch.cli.app import build_app
from fabwatch.cli.check import check
from fabwatch.cli.client import Client
from fabwatch.store.folder import default_folder, listening
from fabwatch.util.errors import FabwatchError, InputError
from tests.support.processes import Daemon
from tests.support.receivers import Service
from tests.support.rig import Rig, job
from tests.support.stage import Stage


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("locked")


@pytest.fixture(scope="module")
def stage(folder):
    with Stage(folder, Rig(jobs=(job("42"),)).step().snapshot, locked=True) as stage:
        yield stage


def health(url, **options):
    return Client(url, **options).get("health", "version")


@pytest.mark.parametrize("command", ["status", "link l0:1", "job 42", "report", "what-if s1"])
def test_a_command_that_reads_takes_a_token_file(stage, folder, command):
    arguments = [*command.split(), "--url", stage.url, "--token-file", str(folder / "token")]
    assert CliRunner().invoke(build_app(), arguments, catch_exceptions=False).exit_code == 0


def test_so_does_check(stage, folder):
    assert check(["h1", "--url", stage.url, "--token-file", str(folder / "token")]) == 0


def test_an_address_may_be_pasted_from_the_demo_or_an_alert(stage, folder, monkeypatch):
    monkeypatch.setenv("FABWATCH_TOKEN_FILE", str(folder / "another"))
    assert health(f"{stage.url}/#token={stage.access.token}")
    assert health(f"{stage.url}/#/incident/2", token_file=folder / "token")


def test_a_wrong_token_is_traced_to_where_it_came_from(stage, monkeypatch):
    monkeypatch.setenv("FABWATCH_TOKEN", "stale")
    with pytest.raises(FabwatchError, match=r"refused the token in \$FABWATCH_TOKEN"):
        health(stage.url)
    monkeypatch.setenv("FABWATCH_TOKEN", "“quoted”")
    with pytest.raises(InputError, match=r"\$FABWATCH_TOKEN must hold one line of ASCII"):
        health(stage.url)
    monkeypatch.setenv("FABWATCH_TOKEN", f"{stage.access.token}\n")
    assert health(stage.url)


def test_the_state_folders_token_goes_only_to_its_own_running_daemon(tmp_path):
    def silence(url):
        return Client(url).send("POST", "silences", {"nodes": ["node001"], "duration": "1h"})

    def tokens_sent(stranger):
        with pytest.raises(FabwatchError, match="needs its token"):
            silence(stranger.url)
        assert stranger.attempts
        return [x for x in seen if x]

    seen, config = [], '[[collector]]\ntype = "emulator"\nfabric = "small"\n'
    with Service() as stranger:
        stranger.outage, handler = 401, stranger.RequestHandlerClass

        class Recording(handler):
            def end_headers(self):
                seen.append(self.headers["Authorization"])
                super().end_headers()

        stranger.RequestHandlerClass = Recording
        with Daemon(tmp_path, config=config) as daemon:
            assert silence(daemon.url)["id"] == 1
            assert tokens_sent(stranger) == []
        with listening(default_folder(), "0.0.0.0", stranger.server_port):
            with pytest.raises(FabwatchError, match="refused the token"):
                silence(stranger.url)
            assert seen[-1] == f"Bearer {(default_folder() / 'token').read_text().strip()}"
        seen.clear()  # Its daemon has stopped, and another program has the port.
        assert tokens_sent(stranger) == []


def test_a_daemon_that_is_there_is_not_said_to_need_starting(stage):
    with pytest.raises(FabwatchError, match=r"TLS handshake failed.*use http://"):
        health(stage.url.replace("http:", "https:"))
    with (
        socket.create_server(("127.0.0.1", 0)) as mute,
        pytest.raises(FabwatchError, match=r"no answer in 0\.05 s"),
    ):
        health(f"127.0.0.1:{mute.getsockname()[1]}", timeout=0.05)


def test_a_list_that_lacks_the_stored_incidents_says_so(tmp_path):
    with Stage(tmp_path, Rig().step().snapshot) as stage:
        stage.health = replace(stage.health, storage_error="cannot write its state")
        done = CliRunner().invoke(build_app(), ["incidents", "--url", stage.url])
    assert "cannot write its state, so resolved incidents may be missing" in done.output


def test_a_fault_in_the_daemon_is_not_taken_for_a_wrong_address(tmp_path):
    with Stage(tmp_path, Rig().step().snapshot) as stage:
        stage.actions.isolated.side_effect = RuntimeError
        with pytest.raises(FabwatchError, match="status 500; its log says why"):
            Client(stage.url).get("what-if", "safe", [("target", "s1")])
