"""The commands for actions, through the real routes, guards and record, on a scripted device."""

import asyncio
import json
import os
import pty
import signal
import socket
import subprocess
import threading
from dataclasses import replace
from typing import NamedTuple

import pytest
from typer.testing import CliRunner

from fabwatch.cli import actions as commands
from fabwatch.cli.app import build_app
from fabwatch.cli.client import Client
from fabwatch.cli.status import _fetch, _frame
from fabwatch.cli.terminal import wrapped
from fabwatch.model.actions import Breaker
from fabwatch.model.address import Address
from fabwatch.report.text import incident_lines
from fabwatch.util.errors import FabwatchError
from fabwatch.web.access import Access, AccessSettings
from fabwatch.web.routes import description
from fabwatch.web.users import UserSettings
from tests.support.acting import Site
from tests.support.openapi import check_answer
from tests.support.processes import (
    FABWATCH,
    PATIENCE,
    Webhook,
    fabwatch,
    free_port,
    get,
    samples_of,
    until,
)
from tests.support.rig import HALF, Rig
from tests.support.stage import Stage

TRUNK, FAR_END = "s1:1", "l0:51"
ROLES = {"vic": "viewer", "ana": "operator", "ada": "admin"}


class Result(NamedTuple):
    status: int
    out: str
    err: str


class Served(Stage):
    """Serves a site's monitor and actions to three users."""

    def __init__(self, folder, **options):
        super().__init__(folder, Rig().step().snapshot)
        self.folder, self._options = folder, options
        for name in ROLES:
            (folder / name).write_text(name * 16)
        users = [UserSettings(name=x, role=y, token_file=folder / x) for x, y in ROLES.items()]
        self.access = Access(AccessSettings(user=users), Address("127.0.0.1", 0), folder)

    def __enter__(self):
        (self.folder / "site").mkdir()
        self.site = Site(self.folder / "site", Rig(jobs=()), **self._options)
        self.site.monitor._on_snapshot = self.published.update
        self.actions, self.records = self.site.actions, self.site.monitor.records
        super().__enter__()
        self.wait(self.site.step(3))
        return self

    def __exit__(self, *failure):
        self.wait(self.site.stop())
        super().__exit__(*failure)

    def wait(self, work):
        return self._run(work)

    def options(self, user="ana"):
        return ["--url", self.url, "--token-file", str(self.folder / user)]

    def run(self, *arguments, user="ana", stdin=""):
        result = CliRunner().invoke(build_app(), [*arguments, *self.options(user)], input=stdin)
        if isinstance(error := result.exception, FabwatchError):  # As `main` reports it.
            return Result(error.exit_code, result.stdout, f"{result.stderr}{error}")
        assert result.exception is None, result.output
        return Result(result.exit_code, result.stdout, result.stderr)

    def trip(self):
        self.records.actions.set_breaker(Breaker("5 links failed", self.site.rig.now))
        self.wait(self.site.step())

    def metric(self, name):
        text = get(f"{self.url}/metrics")[1]
        return [each.value for each in samples_of(text, f"fabwatch_{name}")]


@pytest.fixture
def served(tmp_path, request):
    with Served(tmp_path, **getattr(request, "param", {})) as served:
        yield served


def with_site(**options):
    return pytest.mark.parametrize("served", [options], indirect=True, ids=[""])


def test_it_shows_asks_acts_and_says_how_to_undo(served):
    done = served.run("isolate", FAR_END, "-m", "bad optics", stdin="y\n")
    lines = done.out.splitlines()
    assert done.status == 0
    assert lines[0] == f"Isolate {TRUNK} ↔ {FAR_END}, with the actuator device"
    assert {"jobs", "uplinks", "own_path"} <= {x.split()[1] for x in lines if x.startswith("  ok")}
    assert "without it" in lines[-3]
    assert lines[-1] == f"To undo: fabwatch restore {TRUNK}"
    assert served.site.device.out == {TRUNK}

    assert "is already isolated" in served.run("isolate", TRUNK).out
    assert served.run(*lines[-1].split()[3:], "--yes").status == 0
    assert served.site.device.writes == [(TRUNK, True), (TRUNK, False)]
    listed = json.loads(served.run("actions", "--json", user="vic").out)["actions"]
    assert [(x["verb"], x["target"], x["state"], x["by"], x["reason"]) for x in listed] == [
        ("restore", TRUNK, "done", "ana", ""),
        ("isolate", TRUNK, "done", "ana", "bad optics"),
    ]


def test_nothing_is_done_without_a_yes(served):
    assert served.run("drain", "h1", "--dry-run", "--yes").status == 0
    for answer, words in (("", "--yes"), ("\n", "not confirmed"), ("yes?\n", "not confirmed")):
        done = served.run("drain", "h1", stdin=answer)
        assert done.status == 1
        assert words in done.err
    assert served.site.device.writes == served.site.record == []


def test_stdout_has_only_json(served):
    for arguments, stdin, is_ok, state in (
        (["--dry-run"], "", True, None),
        ([], "n\n", False, None),
        ([], "y\n", True, "done"),
    ):
        done = served.run("drain", "h1", "--json", *arguments, stdin=stdin)
        outcome = json.loads(done.out)
        assert (outcome["ok"], done.status == 0) == (is_ok, is_ok)
        assert (outcome["action"] or {}).get("state") == state
        assert ("Drain h1" in done.err) == bool(stdin)
        check_answer(description("1"), "post", "/api/v1/actions", 200, outcome)
    assert json.loads(served.run("undrain", "h1", "--json", "--yes").out)["ok"]
    check_answer(description("1"), "get", "/api/v1/actions", *served.ask("actions"))


@with_site(min_uplinks=0.75)
def test_a_refusal_gives_its_guard_and_only_an_admin_can_force(served):
    for flags in (["--dry-run"], [], ["--yes"]):
        done = served.run("isolate", TRUNK, *flags, stdin="y\n")
        assert done.status == 1
        assert "REFUSES  uplinks" in done.out
        assert "l0" in done.err
        assert "Go ahead" not in done.err
    refused = served.run("isolate", TRUNK, "--yes", "--force")
    assert (refused.status, "needs the role admin" in refused.err) == (1, True)
    assert served.site.states == [("isolate", TRUNK, "refused")]
    forced = served.run("isolate", TRUNK, "--yes", "--force", user="ada")
    assert (forced.status, "FORCED   uplinks" in forced.out) == (0, True)


def test_bad_input_and_a_viewer_change_nothing(served):
    for arguments in (["isolate", "nope:1"], ["isolate", "l0"], ["drain", "l0"], ["drain", ""]):
        assert served.run(*arguments, "--yes").status == 2
    for arguments in (["drain", "h1", "--yes"], ["actions", "--reset-breaker"]):
        done = served.run(*arguments, user="vic")
        assert (done.status, "needs the role operator" in done.err) == (1, True)
    assert served.run("restore", TRUNK, "--yes").status == 1
    assert served.site.device.writes == []


def test_a_write_that_fails_is_not_called_done(served):
    served.site.device.obeys = False
    done = served.run("isolate", TRUNK, "--yes")
    assert (done.status, done.err) == (1, f"isolate {TRUNK} failed: the device refused")
    assert "To undo" not in done.out


def test_the_confirmed_request_names_the_link_that_was_shown(served):
    served.wait(served.site.flap(TRUNK))
    asked, request = [], served.actions.request
    served.actions.request = lambda each: asked.append(each) or request(each)
    assert served.run("isolate", "#1", stdin="y\n").status == 0
    assert [(x.target, x.dry_run) for x in asked] == [("#1", True), (TRUNK, False)]


def test_an_answer_that_times_out_may_have_been_done(served, monkeypatch):
    release, apply = threading.Event(), served.site.device.apply

    async def slowly(*arguments):
        await asyncio.to_thread(release.wait, PATIENCE)
        await apply(*arguments)

    served.site.device.apply = slowly
    monkeypatch.setattr(commands, "_TIMEOUT", 0.5)
    done = served.run("isolate", TRUNK, "--yes")
    release.set()
    assert done.status == 1
    assert "may have been done; look at `fabwatch actions`" in done.err
    until(lambda: served.site.states == [("isolate", TRUNK, "done")], "the action")


def test_so_may_one_whose_daemon_dies_or_whose_proxy_gives_up():
    def drain(url):
        return str(
            CliRunner().invoke(build_app(), ["drain", "h1", "--yes", "--url", url]).exception
        )

    with socket.create_server(("127.0.0.1", 0)) as dying:
        threading.Thread(target=lambda: dying.accept()[0].close(), daemon=True).start()
        assert "may have been done" in drain(f"127.0.0.1:{dying.getsockname()[1]}")
    with Webhook([(504, {})]) as proxy:
        assert "(HTTP status 504), so it may have been done" in drain(proxy.url)
    assert "start the daemon" in drain(f"127.0.0.1:{free_port()}")


def test_ctrl_c_at_a_terminal_does_nothing(served):
    master, slave = pty.openpty()
    argv = [*FABWATCH, "drain", "h1", *served.options()]
    with subprocess.Popen(argv, stdin=slave, stdout=slave, stderr=subprocess.PIPE) as process:
        assert process.stderr.read(9) == b"Go ahead?"
        process.send_signal(signal.SIGINT)
        assert b"Traceback" not in process.stderr.read()
    os.close(master)
    os.close(slave)
    assert process.returncode
    assert served.site.device.writes == []


def test_an_old_isolation_is_listed_after_many_later_actions(served):
    served.run("isolate", TRUNK, "--yes")
    (held,) = served.site.record
    for number in range(2, 62):
        served.records.actions.put(replace(held, id=number, ended_at=held.at))
    served.wait(served.site.step())
    lines = served.run("actions").out.splitlines()
    assert "done, in effect" in lines[-2]
    assert lines[-1].startswith("And 10 more")
    page = served.ask("actions", offset=58, limit=2)[1]
    assert ([x["id"] for x in page["actions"]], page["next_offset"]) == ([3, 2], 60)
    assert [x["id"] for x in served.ask("actions", state="current")[1]["actions"]] == [1]


def test_status_link_and_metrics_follow_a_proposal_to_its_approval(served):
    served.wait(served.site.flap(TRUNK))
    for command in (["status"], ["link", TRUNK]):
        assert f"\n  Run:    fabwatch isolate {TRUNK}\n" in served.run(*command).out
    assert (served.metric("actions_waiting"), served.metric("links_isolated")) == ([1, 0], [0])
    served.run("isolate", "#1", "--yes")
    for command in (["status"], ["link", TRUNK]):
        text = served.run(*command).out
        assert f"Done:   ana has isolated {TRUNK}\n  Undo:   fabwatch restore {TRUNK}\n" in text
        assert "Run:" not in text
    assert (served.metric("actions_waiting"), served.metric("links_isolated")) == ([0, 0], [1])
    assert "1 link isolated; none of these automatically" in served.run("report").out


def test_what_is_out_of_service_with_no_incident_still_shows(served):
    served.run("isolate", TRUNK, "--yes")
    served.run("drain", "h2", "--yes")
    assert f"Out of service: h2, {TRUNK};" in served.run("status").out
    assert f"fabwatch restore {TRUNK}" in served.run("link", FAR_END).out
    assert served.metric("hosts_drained") == [1]


def test_an_action_that_cannot_be_read_back_is_pending(served):
    def go_silent():
        served.site.device.answers = False
        raise FabwatchError("no answer")

    served.site.device.after_write = go_silent
    done = served.run("isolate", TRUNK, "--yes")
    assert (done.status, "may have been done" in done.err) == (1, True)
    assert served.metric("actions_pending") == [1]
    assert f"ana may have isolated {TRUNK}" in served.run("link", TRUNK).out


@with_site(min_uplinks=0.75)
def test_status_names_the_guard_that_blocks(served):
    served.wait(served.site.flap(TRUNK))
    text = served.run("status").out
    assert f"  Guard:  isolate {TRUNK} is blocked: l0 " in text
    assert "Run:" not in text


def test_a_tripped_breaker_shows_until_it_is_reset(served):
    served.trip()
    for command in (["status"], ["link", TRUNK], ["actions"]):
        text = served.run(*command).out
        assert "Breaker: TRIPPED (5 links failed)" in text
        assert "fabwatch actions --reset-breaker\n" in text
    assert served.metric("breaker_tripped") == [1]
    assert served.run("actions", "--reset-breaker").out == "The breaker is reset.\n"
    assert "Breaker" not in served.run("status").out
    assert served.metric("breaker_tripped") == [0]
    assert served.site.log[-1] == ("ana", "breaker_reset")


@with_site(actuator=False)
def test_with_no_actuator_the_tools_own_commands_are_shown_and_never_wrapped(served):
    served.site.rig.set_link("h1:mlx5_0", **HALF)
    served.wait(served.site.step(5))
    (command,) = served.site.incident.commands
    assert command.command.startswith("scontrol update NodeName=h1 ")
    assert f"Run:    {command.command}\n  Undo:   {command.undo}\n" in served.run("status").out
    assert "no [[actuator]]" in served.run("drain", "h1", "--yes").err

    incident = served.site.incident.to_json()
    narrow = [x.plain for line in incident_lines(incident, False) for x in wrapped(line, 40)]
    assert f"  Run:    {command.command}" in narrow
    screen = _frame((_fetch(Client(served.url), False), None), 45, 100)
    assert not any("scontrol" in row.plain for row in screen)
    over = incident_lines(incident | {"resolved_at": incident["opened_at"]})
    assert not any(line.is_command for line in over)


def doctor(folder, text):
    (folder / "c.toml").write_text(
        f'state_dir = "state"\n[[collector]]\ntype = "emulator"\nfabric = "small"\n{text}'
    )
    done = fabwatch("doctor", "--config", folder / "c.toml", "--json")
    checks = json.loads(done.stdout)["checks"]
    return done.returncode, [tuple(x.values()) for x in checks if x["name"].startswith("act")]


def test_doctor_says_what_can_change_the_fabric(tmp_path):
    host = socket.gethostname()
    actions = f'[actions]\nautomatic = ["drain"]\nprimary = "{host}"\n'
    assert doctor(tmp_path, f'[[actuator]]\ntype = "emulator"\n{actions}') == (
        0,
        [
            ("actuator emulator", "ok", "can isolate and drain; emulated, not a real fabric"),
            ("actions", "ok", "fabwatch will drain without asking"),
            ("actions.primary", "ok", f"this host, {host}, is the one that may act"),
        ],
    )


def test_doctor_finds_an_actuator_that_fails_and_a_verb_that_has_none(tmp_path):
    ufm = f'type = "ufm"\nurl = "http://127.0.0.1:{free_port()}"\ntoken_file = "ufm.token"\n'
    (tmp_path / "ufm.token").write_text("secret")
    actions = '[actions]\nautomatic = ["drain", "isolate"]\nprimary = "the-other"\n'
    status, checks = doctor(tmp_path, f"[[actuator]]\n{ufm}{actions}")
    assert status == 1
    assert [each[:2] for each in checks] == [
        ("actuator ufm", "failed"),
        ("actions", "note"),
        ("actions.automatic", "note"),
        ("actions.primary", "note"),
    ]
    assert checks[1][2] == "this daemon is not the primary, so it changes nothing"
    assert "no [[actuator]] can drain" in checks[2][2]
    _, checks = doctor(tmp_path, f'[[actuator]]\n{ufm}[actions]\nautomatic = ["isolate"]\n')
    text = "fabwatch is set to isolate without asking, but cannot through ufm until that works"
    assert checks[1:] == [("actions", "note", text)]
