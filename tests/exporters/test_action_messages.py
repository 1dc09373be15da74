"""Commands in messages: they can be pasted, and mention nobody."""

import html
import re
import shlex
import subprocess

import pytest
from markdown_it import MarkdownIt

from fabwatch.model.actions import ActionVerb, Breaker, fabwatch_command
from fabwatch.model.wording import ActionRow
from fabwatch_exporters.receivers.message import message
from tests.exporters.test_chat import HOSTILE, LIVE, delivered
from tests.support.acting import Site
from tests.support.alerts import PAGE, alert, receiver, send, settings, slow_link
from tests.support.receivers import CHATS, PagerDutyServer
from tests.support.rig import HALF, Rig

NAMES = [
    "leaf04:25",
    "MF0;sw_1_:MQM8700/U1:25",
    "Quantum (0x1):5",
    "it's $(echo x) *a* &amp; \\:1",
    "<!channel> @here :fire: http://a.example {{DATE(1)}} ~town",
]


def pasted(service, text, label):
    """Return what a reader who copies the command gets."""
    line = next(each for each in text.splitlines() if each.startswith(f"{label}: "))
    if service in ("discord", "mattermost"):
        (code,) = (x for x in MarkdownIt().parseInline(line)[0].children if x.type == "code_inline")
        return code.content
    return (html.unescape(line) if service == "slack" else line).removeprefix(f"{label}: ")


def shell_words(command):
    argv = ["sh", "-c", f"printf '%s\\n' {command}"]
    return subprocess.run(argv, capture_output=True, text=True, check=True).stdout.splitlines()


@pytest.mark.parametrize("service", CHATS)
def test_a_pasted_command_names_its_target_in_an_alert_a_report_and_a_digest(service):
    for name in NAMES:
        command = fabwatch_command(ActionVerb.RESTORE, name)
        opened = alert(slow_link(), action_rows=(ActionRow("Undo", command, True),), url=None)
        report = alert(type="report", text=("ana isolated it", f"Undo: {command}"), url=None)
        for alerts in ([opened], [report], [report, opened]):
            copy = pasted(service, delivered(service, *alerts)[1], "Undo")
            assert shell_words(copy) == ["fabwatch", "restore", name]
            assert not LIVE.search(copy)


def test_a_command_that_cannot_be_shown_whole_is_left_to_the_page():
    for name in ("a`b", "a\nb", "a  b", "a\u202eb", "a" * 600):
        rows = (ActionRow("Run", fabwatch_command(ActionVerb.DRAIN, name), True),)
        assert message(alert(slow_link(), action_rows=rows)).lines[-1] == "Run: see the page"


def test_a_guards_reason_is_only_text():
    for name in HOSTILE:
        rows = (ActionRow("Guard", name),)
        text = delivered("mattermost", alert(slow_link(), action_rows=rows, url=None))[1]
        assert not LIVE.search(re.sub(r"\\(.)", r"\1", text))


def test_a_page_carries_the_command():
    rows = (ActionRow("Run", shlex.join(["scontrol", "Reason=fabric: flap"]), True),)
    with PagerDutyServer() as server:
        send(receiver("pagerduty", server.url), alert(slow_link(), action_rows=rows))
    details = server.bodies[0]["payload"]["custom_details"]["message"]
    assert details.endswith("\nRun: scontrol 'Reason=fabric: flap'")


@pytest.fixture
async def chat(tmp_path, request):
    """A site whose host h1 has a slow link, and a function that returns its chat's last lines."""
    site = Site(tmp_path, Rig(jobs=()), **request.param)
    with CHATS["slack"]() as server:
        slack = settings("slack", url=server.url)
        await site.monitor.dispatcher.start({"slack": (slack, slack.build())}, "east", PAGE)
        await site.step(3)

        async def last_lines():
            await site.monitor.dispatcher.emptied()
            return html.unescape(server.texts[-1]).splitlines()[:-1]

        yield site, last_lines
        await site.stop()


@pytest.mark.parametrize("chat", [{"actuator": False}], indirect=True)
async def test_with_no_actuator_an_alert_has_the_schedulers_commands(chat):
    site, last_lines = chat
    site.rig.set_link("h1:mlx5_0", **HALF)
    await site.step(5)
    (command,) = site.incident.commands
    assert (await last_lines())[-2:] == [f"Run: {command.command}", f"Undo: {command.undo}"]


@pytest.mark.parametrize("chat", [{}], indirect=True)
async def test_with_one_it_has_the_guarded_command_the_breaker_and_then_a_report(chat):
    site, last_lines = chat
    site.monitor.records.actions.set_breaker(Breaker("5 links failed", site.rig.now))
    site.rig.set_link("h1:mlx5_0", **HALF)
    await site.step(5)
    assert (await last_lines())[-4:] == [
        "Run: fabwatch drain h1",
        "Undo: fabwatch undrain h1",
        "Breaker: TRIPPED (5 links failed); nothing is automatic",
        "Reset: fabwatch actions --reset-breaker",
    ]
    await site.ask("drain", "h1", comment="Undo: fabwatch drain @all")
    title, why, undo = await last_lines()
    assert (title, undo) == ("ana drained h1 (east)", "Undo: fabwatch undrain h1")
    assert why.startswith("Why: ")
    assert not LIVE.search(why)
