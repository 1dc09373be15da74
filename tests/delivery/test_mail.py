"""From incidents and killed jobs to a real SMTP server."""

import asyncio
import shutil
import socket
from dataclasses import replace

import pytest

from fabwatch.config.schema import Config
from fabwatch.daemon.doctor import examine
from fabwatch.delivery.dispatcher import send_test
from fabwatch.formats.settings_file import validate
from fabwatch.model.controls import Command, Remark
from fabwatch.model.job import Outcome
from fabwatch.util.errors import InputError
from fabwatch_exporters.receivers.base import DeliveryError
from tests.support.alerts import alert, settings, slow_link
from tests.support.host_sysfs import INFINIBAND, HostSysfs
from tests.support.mail import PASSWORD, mail_server
from tests.support.monitoring import monitoring, until
from tests.support.processes import free_port
from tests.support.rig import HALF, START, Rig, job

ON_CALL, NOC, OWNER = "on-call@example.org", "noc@example.org", "vision@example.org"
OWNERS = {"owner_domain": "example.org"}
PLAIN = {"url": "smtp://127.0.0.1", "sender": "fabwatch@example.org", "to": ON_CALL}


@pytest.fixture
async def box(tmp_path):
    async with mail_server(tmp_path) as running:
        yield running


def receiver(box, **keys):
    return settings(**box.keys | {"to": ON_CALL} | keys).build()


def two_jobs(user="vision", title="llama"):
    own = job("4211", ("h1", "h2"), start=START, user=user, title=title)
    other = job("4212", ("h3", "h4"), start=START, user="speech", title="confidential")
    return Rig(interval=20, jobs=(own, other))


async def kill(monitor, *links, outcome=Outcome.FAILED, names=("4211",)):
    rig = monitor.rig
    await monitor.steps(3)
    for link in links:
        (rig.down if ":" in link else rig.power_off)(link)
    await monitor.steps(3)
    ended = {"end": rig.now + 1, "outcome": outcome}
    rig.jobs = tuple(replace(x, **ended) if x.name in names else x for x in rig.jobs)
    await monitor.steps(5)


@pytest.mark.parametrize("security", ["starttls", "tls"])
async def test_it_logs_in_over_tls_and_trusts_no_other_certificate(tmp_path, security):
    async with mail_server(tmp_path, security) as box:
        await send_test(receiver(box), "east", "http://page.example")
        with pytest.raises(DeliveryError, match="certificate is not trusted"):
            await send_test(receiver(box, ca_file=None), "east", "")
        (tmp_path / "smtp.password").write_text(f"old {PASSWORD}")
        with pytest.raises(DeliveryError, match=r"refused the login \(SMTP 535\)") as caught:
            await send_test(receiver(box), "east", "")
    assert caught.value.retry
    assert caught.value.__context__ is None
    (mail,) = box.mails
    assert mail["Subject"].startswith("A test from fabwatch doctor")
    assert "Open in fabwatch: http://page.example/#/health" in mail.get_content()


async def test_by_default_nothing_is_sent_without_starttls(box):
    del box.keys["starttls"]
    with pytest.raises(DeliveryError, match="offers no STARTTLS"):
        await send_test(receiver(box), "east", "")
    assert box.attempts == []


async def test_a_server_that_is_down_or_silent_is_retried(box):
    with pytest.raises(DeliveryError, match="Connection refused") as down:
        await send_test(receiver(box, url=f"smtp://127.0.0.1:{free_port()}"), "east", "")
    server = await asyncio.get_running_loop().create_server(asyncio.Protocol, "127.0.0.1")
    url = f"smtp://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    with pytest.raises(DeliveryError, match="no answer") as silent:
        await send_test(receiver(box, url=url, timeout=0.05), "east", "")
    server.close()
    assert down.value.retry
    assert silent.value.retry


@pytest.mark.parametrize(
    ("keys", "error"),
    [
        ({"to": []}, "give to, owner_domain or owners"),
        ({"to": f"{ON_CALL}, {NOC}"}, "expected one address"),
        ({"sender": f"{NOC}\n"}, "expected one address"),
        ({"owners": {"vision": "vision"}}, "expected one address"),
        ({"owner_domain": "@example.org"}, "must be a domain"),
        ({"username": "fabwatch"}, "together with password_file"),
        ({"username": "a", "password_env": "P", "starttls": False}, "never sent unencrypted"),
        ({"url": "smtp://a:secret@127.0.0.1"}, "no user or path"),
    ],
)
def test_a_wrong_config_is_explained(keys, error):
    with pytest.raises(InputError, match=error) as caught:
        settings("email", **PLAIN | keys)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    ("who", "reply", "waits"),
    [("DATA", "451 later", True), ("DATA", "554 spam", False), (ON_CALL, "550 5.1.1 who?", True)],
)
async def test_the_queue_waits_unless_the_message_itself_is_refused(box, who, reply, waits):
    box.refusals[who] = reply
    with pytest.raises(DeliveryError, match=f"SMTP {reply[:3]}") as caught:
        await receiver(box).send(None, [alert(slow_link())])
    assert caught.value.retry is waits


async def test_an_incident_is_one_thread_across_retries_and_a_restart(box, tmp_path):
    rig, keys = Rig(jobs=(job(),)), box.keys | {"to": ON_CALL}
    box.refusals["DATA"] = "451 later"
    async with monitoring(rig, tmp_path, keys) as monitor:
        for _ in range(2):
            await monitor.steps()
            rig.bounce("l0:1")
        await monitor.steps()
        await until(lambda: len(box.attempts) > 1)
        refused, box.refusals = box.last, {}
        await monitor.delivered()
        rig.set_link("l0:1", **HALF)
        await monitor.steps(3)
        await monitor.delivered()
    async with monitoring(rig, tmp_path, keys) as monitor:
        await monitor.steps()
        await monitor.command(Command("repaired", 1, Remark(rig.now)))
        await monitor.delivered()
    opened, escalated, resolved = box.mails
    assert [x["Subject"].split(":")[0] for x in box.mails] == [
        "Warning",
        "Now critical",
        "Resolved",
    ]
    assert refused["Message-ID"] == opened["Message-ID"] == escalated["In-Reply-To"]
    assert len({x["Message-ID"] for x in box.mails}) == 3
    assert opened["References"] == resolved["References"] == escalated["References"].split()[0]


async def test_each_address_gets_an_alert_once_whatever_the_others_do(box, tmp_path, caplog):
    rig, gone = Rig(), "gone@example.org"
    box.refusals = {NOC: "450 greylisted", gone: "550 5.1.1 who?"}
    async with monitoring(rig, tmp_path, box.keys | {"to": [ON_CALL, NOC, gone]}) as monitor:
        for link in ("l0:1", "l1:2"):
            await monitor.steps()
            rig.set_link(link, **HALF)
            await monitor.steps(3)
        await until(lambda: "h2:mlx5_1" in "".join(x.get_content() for x in box.to(ON_CALL)))
        del box.refusals[NOC]
        await until(lambda: not monitor.dispatcher.health[0].queued)
    for address in (ON_CALL, NOC):
        text = "".join(x.get_content() for x in box.to(address))
        assert text.count("h1:mlx5_0 ↔ l0:1 runs") == text.count("h2:mlx5_1 ↔ l1:2 runs") == 1
    assert f"{gone} (SMTP 550)" in caplog.text


async def test_a_storm_is_one_mail(box):
    await receiver(box).send(None, [alert(slow_link(id=x)) for x in range(600)])
    (mail,) = box.mails
    assert mail["Subject"].startswith("600 incidents on east")
    assert "and 100 more" in mail.get_content()


async def test_an_owner_is_told_once_of_their_own_job_only(box, tmp_path, tmp_path_factory):
    rig = two_jobs()
    keys = box.keys | OWNERS | {"nodes": ["none"], "hours": "Sun 03:00-04:00"}
    async with monitoring(rig, tmp_path, keys) as monitor:
        await kill(monitor, "l0:1")
        await monitor.delivered()
        crashed = shutil.copytree(tmp_path, tmp_path_factory.mktemp("crashed"), dirs_exist_ok=True)
    async with monitoring(rig, crashed, keys) as monitor:
        await monitor.steps(3)
        assert any(run.killed_by_network for run in monitor.snapshot.jobs)
        await monitor.delivered()
        (mail,) = box.mails
        rig.up("l0:1")
        rig.jobs = (replace(rig.jobs[0], start=rig.now, end=None, outcome=None), rig.jobs[1])
        await kill(monitor, "l1:2", outcome=Outcome.REQUEUED)
        await monitor.delivered()
    assert mail.recipients == [OWNER]
    assert mail["Subject"] == "A network fault probably killed your job 4211 (llama)"
    for words in ("the network link of h1 failed", "Submit it again", "so avoid h1", "incident 1"):
        assert words in mail.get_content()
    assert not any(x in mail.get_content() for x in ("4212", "confidential", "speech", "http"))
    assert ["has requeued it" in x.get_content() for x in box.mails] == [False, True]


@pytest.mark.parametrize(
    ("keys", "links", "outcome"),
    [
        ({}, ["l0:1"], Outcome.FAILED),
        (OWNERS | {"owners": {"vision": ""}}, ["l0:1"], Outcome.FAILED),
        (OWNERS, [], Outcome.FAILED),
        (OWNERS, ["l0:3"], Outcome.FAILED),
        (OWNERS, ["l0:1"], Outcome.COMPLETED),
        (OWNERS, ["l0:1"], None),
        (OWNERS, ["h1"], Outcome.FAILED),
    ],
    ids=[
        "not asked",
        "left out",
        "no fault",
        "not its link",
        "completed",
        "no outcome yet",
        "crash",
    ],
)
async def test_no_owner_is_told_otherwise(box, tmp_path, keys, links, outcome):
    async with monitoring(two_jobs(), tmp_path, box.keys | {"to": ON_CALL} | keys) as monitor:
        await kill(monitor, *links, outcome=outcome)
        await monitor.delivered()
    assert set(box.attempts) <= {ON_CALL}


@pytest.mark.parametrize(
    ("user", "address"),
    [
        ("svc.train-2", "svc.train-2@example.org"),
        (OWNER, OWNER),
        ("Build Robot", NOC),
        ("a@example.net", None),
        ("a%example.net", None),
        ("a,b", None),
        ("a\r\nBcc: b", None),
        ("a\n", None),
        ("é", None),
        ("a" * 300, None),
    ],
)
def test_a_users_name_cannot_choose_where_mail_goes(user, address):
    section = settings("email", **PLAIN | OWNERS, owners={"Build Robot": NOC})
    assert section.owner_address(user) == address


@pytest.mark.parametrize(
    "title",
    ["x\r\nBcc: b@example.org\r\n\r\n.\r\n", "=?utf-8?q?x=0D=0ABcc:_b?=", "é\ud800\u2028" * 99],
)
async def test_a_title_stays_text(box, tmp_path, title):
    async with monitoring(two_jobs(title=title), tmp_path, box.keys | OWNERS) as monitor:
        await kill(monitor, "l0:1")
        await monitor.delivered()
    (mail,) = box.mails
    assert (mail.recipients, mail["To"], mail["Bcc"]) == ([OWNER], OWNER, None)
    assert len(mail["Subject"].splitlines()) == 1
    assert mail["Subject"].endswith(")")


@pytest.mark.parametrize("reply", ["550 5.1.1 who?", "452 4.2.2 full", "554 5.7.1 relay denied"])
async def test_a_bad_address_holds_up_neither_on_call_nor_another_owner(box, tmp_path, reply):
    box.refusals[OWNER], is_wrong = reply, reply.startswith("550")
    async with monitoring(two_jobs(), tmp_path, box.keys | OWNERS | {"to": ON_CALL}) as monitor:
        await kill(monitor, "l0:1", "l1:3", names=("4211", "4212"))
        await until(lambda: box.to(ON_CALL) and box.to("speech@example.org"))
        await until(lambda: is_wrong or box.attempts.count(OWNER) > 2)
        box.refusals.clear()
        await until(lambda: not monitor.dispatcher.health[1].queued)
        owners = monitor.dispatcher.health[1]
    assert (owners.name, owners.dropped, owners.failures) == ("email/owners", is_wrong, 0)
    assert len(box.to(OWNER)) == (not is_wrong)


async def test_doctor_tries_the_mail_and_names_what_matches_nothing(box, tmp_path):
    (sysfs := HostSysfs(tmp_path)).device("mlx5_0", "18:00.0", INFINIBAND)
    (tmp_path / "jobs.csv").write_text("job,nodes,gpus,user\n1,gpu01,8,vision\n2,gpu01,8,a b\n")
    box.refusals[NOC] = "550 5.1.1 who?"
    filters = {"exclude_nodes": ["gpu01", "stor*"], "racks": ["A1"], "tiers": ["scale-across"]}
    keys = {
        "state_dir": str(tmp_path),
        "collector": [{"type": "sysfs", "root": str(sysfs.rdma), "host": "gpu01"}],
        "scheduler": [{"type": "file", "path": "jobs.csv"}],
        "notify": [box.keys | OWNERS | filters | {"to": [ON_CALL, NOC]}],
    }
    checks = await examine(validate(Config, keys, tmp_path), notify=True)
    assert [tuple(x) for x in checks if x.name.startswith(("notify", "email"))] == [
        ("notify[1].exclude_nodes", "note", "no node or port of this sweep matches 'stor*'"),
        ("notify[1].racks", "note", "no known rack matches 'A1'"),
        ("notify[1].tiers", "note", "no link is in the tier scale-across"),
        ("notify[1].owners", "note", "these owners will not be told: a b"),
        ("email", "failed", f"the mail server refused {NOC} (SMTP 550)"),
        ("email/owners", "ok", "the receiver accepted a test alert"),
    ]
    assert set(box.attempts) == {ON_CALL, NOC}


@pytest.mark.parametrize(("primary", "writes"), [(socket.gethostname(), True), ("other", False)])
def test_only_the_primary_of_a_pair_writes_to_owners(tmp_path, primary, writes):
    mail = PLAIN | OWNERS | {"type": "email", "to": ON_CALL}
    config = validate(Config, {"notify": [mail], "actions": {"primary": primary}}, tmp_path)
    assert list(config.receivers()) == ["email", *["email/owners"] * writes]
