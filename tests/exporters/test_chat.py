import html
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from fabwatch_exporters.receivers.base import DeliveryError
from tests.support.alerts import PAGE, alert, life, receiver, send, slow_link
from tests.support.receivers import CHATS, DiscordServer, PagerDutyServer

HOSTILE = [
    "<!channel> <@U123> <at>all</at> @everyone @here ~town-square #tag",
    "[click](http://a.example) <https://a.example|b> www.a.example me@a.example mailto:me",
    "*a* **b** _c_ __d__ e__f__g ~~h~~ `i` ```j``` ||k|| $l$ \\*m\\* &amp; <b>n</b>",
    ":fire: x:fire:fire:100: :+1: :) ;-) {{DATE(2027-01-15)}}",
    "# heading\n> quote\n\n    code\r\n| a | b |\u2028---\u202e\x1b[2J",
    "- item",
    "1. item",
    "===",
]
# What acts in one service or another with no markup round it.
LIVE = re.compile(r"@\w|<[!@#\w]|://|www\.|mailto:\w|:[\w+-]+:|[:;]-?\)|\{\{|~\w|#\w|[\u202e\x1b]")

each_chat = pytest.mark.parametrize("service", CHATS)
pieces = st.text(st.characters(exclude_categories=())) | st.sampled_from('&<*_\\"@😀é\ud800 ')
texts = st.builds(
    lambda piece, times: (piece * times)[:5000], pieces, st.sampled_from([1, 99, 5000])
)


def named(name, number=1, summary=None):
    """An incident with this in each place that holds a name."""
    by = {"by": name, "comment": name, "state": "failed"}
    incident = slow_link(id=number, summary=summary or name, action=name, cable=name, repair=by)
    incident |= {"state": "acknowledged", "acknowledged": by}
    incident["ports"] = [dict.fromkeys(("node", "port", "rack", "label"), name)] * 2
    incident["impact"] |= {"jobs": [name], "job_titles": {name: f"{name}!"}}
    return incident


def delivered(service, *alerts):
    with CHATS[service]() as server:
        send(receiver(service, server.url), *alerts)
    (body,) = server.bodies
    return body, server.text(body)


@pytest.mark.slow
@each_chat
def test_each_service_takes_every_kind_of_alert(service):
    warning, critical, resolved = life()
    with CHATS[service]() as server:
        chat = receiver(service, server.url)
        for each in (
            alert(warning),
            alert(critical, "escalated"),
            alert(resolved, "resolved"),
            alert(type="report", text=("Maintenance ended", "Nothing is worse.")),
            alert(type="test", text=("A test",), url=None),
        ):
            send(chat, each)
    titles = ["Warning: flapping", "Now critical", "Resolved", "Maintenance ended", "A test"]
    assert all(title in text for title, text in zip(titles, server.texts, strict=True))
    for words in ("h1:mlx5_0 ↔ l0:1", "512 GPUs of train", "Action: Drain h1 first"):
        assert words in server.texts[0]
    assert f"{PAGE}#incident-1" in json.dumps(server.bodies[0])


@each_chat
@pytest.mark.parametrize("count", [1, 2], ids=["message", "digest"])
def test_names_mention_nobody_and_link_nowhere(service, count):
    for name in HOSTILE:
        alerts = [alert(named(name, n), fabric=name, url=None) for n in range(count)]
        body, text = delivered(service, *alerts)
        selected = re.sub(r"\\(.)", r"\1", html.unescape(text))
        assert not LIVE.search(selected), name
        if service == "slack":
            assert {(x["text"]["type"], x["text"]["emoji"]) for x in body["blocks"]} == {
                ("plain_text", False)
            }
            assert not body["mrkdwn"]
            assert not re.search(r"[<>]|&(?!amp;|lt;|gt;)", text + body["text"])
        if service == "discord":
            assert body["allowed_mentions"] == {"parse": []}


@pytest.mark.parametrize("service", ["discord", "mattermost"])
def test_a_markdown_parser_finds_only_the_names_as_written(service):
    parser = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    for name in HOSTILE:
        _, text = delivered(service, alert(named(name), url=None))
        page = parser.render(text.partition("\n")[2])
        assert re.findall(r"<\w+", page) == ["<p"], name
        written = " ".join(name.split()).replace("\u202e", "?").replace("\x1b", "?")
        assert html.unescape(page).replace("\u200b", "").startswith(f"<p>{written}\n")


def test_the_address_of_the_page_cannot_end_its_link():
    each = alert(slow_link(), url=f"{PAGE}a) b|c><!here>")
    assert delivered("mattermost", each)[1].endswith("/a%29%20b%7Cc%3E%3C%21here%3E)")


@pytest.fixture(scope="module", params=[*CHATS, "pagerduty"])
def running(request):
    with CHATS.get(request.param, PagerDutyServer)() as server:
        yield server, receiver(request.param, server.url)


@pytest.mark.slow
@given(name=texts, summary=texts, fabric=texts, path=texts, count=st.sampled_from([1, 1, 2, 12]))
def test_no_text_breaks_a_limit(running, name, summary, fabric, path, count):
    server, sender = running
    more = {"fabric": fabric, "url": PAGE + path[:150]}
    alerts = [alert(named(name, n, summary), **more) for n in range(count)]
    test = alert(type="test", text=(name, *[summary] * count * 5), **more)
    before = len(server.bodies)
    send(sender, *alerts[: sender.max_in_flight])
    send(sender, test)
    assert len(server.bodies) == before + 2
    assert server.refusals == []


@each_chat
def test_the_action_survives_the_longest_names(service):
    assert "Action: " in delivered(service, alert(named("&*😀" * 2000)))[1]


@pytest.mark.parametrize(
    ("service", "least"), [("slack", 25), ("teams", 90), ("discord", 35), ("mattermost", 140)]
)
def test_500_incidents_are_one_message_with_the_costliest_first(service, least):
    alerts = []
    for number in range(500):
        cost = number * 7 % 500
        incident = slow_link(id=number)
        incident["summary"] = incident["summary"].replace("h1:", f"h{cost}:")
        incident["impact"]["gpus_lost"] = dict.fromkeys(("low", "expected", "high"), cost)
        alerts.append(alert(incident))
    _, text = delivered(service, *alerts)
    listed = [int(host) for host in re.findall(r"^• Critical: h(\d+):", text, re.M)]
    assert len(listed) >= least
    assert listed == list(range(499, 499 - len(listed), -1))
    for words in ("500 incidents on east", "124,750 GPUs", f"and {500 - len(listed)} more."):
        assert words in text


def first_refusal(chat):
    with pytest.raises(DeliveryError) as caught:  # noqa: PT012
        for _ in range(10):
            send(chat, alert(slow_link()))
    return caught.value


@each_chat
def test_a_service_that_is_sent_too_much_says_how_long_to_wait(service):
    with CHATS[service](limited=True) as server:
        server.rate = 2, 200
        refusal = first_refusal(receiver(service, server.url))
    assert refusal.retry
    assert 100 < refusal.wait <= 200
    assert len(server.bodies) == 2
    assert server.throttled == (0 if service == "discord" else 1), "only Discord warns beforehand"


@pytest.mark.parametrize(
    ("headers", "body", "wait"),
    [
        pytest.param({"Retry-After": 2}, '{"retry_after": 1.25}', 1.25, id="seconds"),
        pytest.param({"Retry-After": 2}, '{"retry_after": 1250}', 2, id="milliseconds"),
        pytest.param({}, '{"retry_after": 64000}', 300, id="milliseconds alone"),
        pytest.param({"X-RateLimit-Reset-After": 0.5}, "<html>", 0.5, id="no JSON"),
        pytest.param({}, '{"retry_after": NaN}', None, id="nonsense"),
        pytest.param({}, "[" * 4000, None, id="deep"),
    ],
)
def test_discord_has_its_own_ways_to_say_wait(headers, body, wait):
    with DiscordServer([(429, headers, body)]) as server:
        assert first_refusal(receiver("discord", server.url)).wait == wait


def test_discord_is_asked_to_confirm_and_keeps_the_thread():
    with DiscordServer() as server:
        send(receiver("discord", f"{server.url}?thread_id=5"), alert(slow_link()))
    assert server.requests[0].path == "/secret-path?thread_id=5&wait=true"
