import time
from datetime import datetime

import pytest

from fabwatch.model.finding import Severity
from tests.support.alertmanager import Alertmanager
from tests.support.alerts import PAGE, alert, life, receiver, send, slow_link
from tests.support.receivers import Service


@pytest.fixture
def manager(tmp_path):
    with Alertmanager(tmp_path) as running:
        yield running


def severities(labels):
    return [each["severity"] for each in labels]


def ends_at(entry):
    return datetime.fromisoformat(entry["endsAt"]).timestamp()


def test_an_incident_fires_escalates_and_resolves(manager):
    warning, critical, resolved = life()
    sender = receiver("alertmanager", manager.url, labels={"team": "network"})
    send(sender, alert(warning))
    (labels,) = manager.until(manager.pages, "a page")
    own = {"alertname": "FabwatchIncident", "fabric": "east", "key": warning["key"]}
    assert labels == own | {"severity": "warning", "team": "network"}
    (firing,) = manager.firing()
    assert warning["summary"] in firing["annotations"]["summary"]
    assert "Action: Drain h1 first" in firing["annotations"]["description"]
    assert firing["generatorURL"].startswith(PAGE)

    send(sender, alert(critical, "escalated", was=Severity.WARNING))
    manager.until(lambda: "critical" in severities(manager.pages()), "a second page")
    manager.until(lambda: len(manager.firing()) == 1, "the warning to end")
    assert manager.firing()[0]["labels"]["severity"] == "critical"

    send(sender, alert(resolved, "resolved", was=Severity.CRITICAL))
    manager.until(lambda: "critical" in severities(manager.pages("resolved")), "the all-clear")
    assert manager.firing() == []


def test_two_senders_give_one_page(manager):
    one, other = (receiver("alertmanager", manager.url) for _ in range(2))
    warning, _, resolved = life()
    send(one, alert(warning))
    manager.until(manager.pages, "a page")
    differing = {"id": 9, "kind": "link_down", "summary": "Later", "opened_at": warning["began_at"]}
    send(other, alert(warning | differing, url="https://other.example.org/"))
    assert len(manager.firing()) == 1
    send(other, alert(resolved | {"severity": "warning"}, "resolved"))
    manager.until(lambda: manager.pages("resolved"), "the all-clear")
    assert len(manager.pages()) == 1


def test_it_fires_for_four_repeats_from_each_send(manager):
    sender = receiver("alertmanager", manager.url, repeat_every="10m")
    assert sender.repeat_every == 600
    for _ in range(2):
        before = time.time()
        send(sender, alert(slow_link(opened_at="2020-01-01T00:00:00Z")))
        assert before - 0.001 <= ends_at(manager.firing()[0]) - 2400 <= time.time() + 0.001


@pytest.mark.parametrize("error", [-3600, 730 * 86400])
def test_it_fires_and_resolves_on_time_whatever_the_hosts_clock_says(manager, monkeypatch, error):
    true = time.time
    monkeypatch.setattr(time, "time", lambda: true() + error)
    _, critical, resolved = life()
    sender = receiver("alertmanager", manager.url)
    send(sender, alert(critical))
    (firing,) = manager.firing()
    assert 0 < ends_at(firing) - true() <= 240
    manager.until(manager.pages, "a page")
    send(sender, alert(resolved, "resolved"))
    assert manager.firing() == []


def test_it_ends_when_no_daemon_repeats_it(manager):
    send(receiver("alertmanager", manager.url, repeat_every="1s"), alert(slow_link()))
    manager.until(manager.pages, "the alert to fire")
    manager.until(lambda: not manager.firing(), "the alert to lapse")


def test_a_batch_is_taken_in_order_whatever_its_names(manager):
    _, critical, resolved = life()
    odd = [slow_link(key=f"k{n}", summary="<!here>\ud800\n😀" * 200) for n in range(20)]
    batch = [alert(critical), alert(resolved, "resolved"), alert(type="test", text=("A test",))]
    send(receiver("alertmanager", manager.url), *batch, *map(alert, odd))
    manager.until(lambda: len(manager.firing()) == 21, "all but the resolved one")
    assert critical["key"] not in [each["labels"]["key"] for each in manager.firing()]
    assert "<!here>" not in str(manager.firing())


@pytest.mark.parametrize("ending", ["", "/", "/api/v2/alerts"])
def test_it_works_behind_a_proxy_that_wants_a_prefix_and_a_token(tmp_path, ending):
    (tmp_path / "token").write_text("t0ken\n")
    with Service() as proxy:
        sender = receiver("alertmanager", proxy.url + ending, token_file=str(tmp_path / "token"))
        send(sender, alert(slow_link()))
    (request,) = proxy.requests
    assert request.path == "/secret-path/api/v2/alerts"
    assert request.headers["Authorization"] == "Bearer t0ken"
