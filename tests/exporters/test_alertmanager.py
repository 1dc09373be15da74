import re
import time
from datetime import datetime

import pytest
import yaml

from fabwatch.model.finding import Severity
from tests.support.alertmanager import Alertmanager
from tests.support.alerts import PAGE, alert, life, receiver, send, slow_link
from tests.support.deployment import ROOT, output
from tests.support.monitoring import monitoring, until
from tests.support.processes import need
from tests.support.receivers import Service
from tests.support.rig import HALF, Rig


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


def test_a_sites_own_label_wins_over_the_place(manager):
    sender = receiver("alertmanager", manager.url, labels={"rack": "hall-b"})
    send(sender, alert(slow_link(), place={"node": "h1", "rack": "A1"}))
    (firing,) = manager.firing()
    assert firing["labels"].items() >= {"node": "h1", "rack": "hall-b"}.items()


async def test_an_alert_whose_place_changes_is_ended_at_once(manager, tmp_path):
    def places():
        common = {"alertname", "fabric", "key", "severity"}
        return [{x: y for x, y in z["labels"].items() if x not in common} for z in manager.firing()]

    rig = Rig().in_racks(h1="A1", l0="N1")
    keys = {"type": "alertmanager", "url": manager.url}
    async with monitoring(rig, tmp_path, keys) as monitor:
        await monitor.steps()
        rig.set_link("l0:1", **HALF)
        await monitor.steps(2)
        await monitor.delivered()
        host = {"subject": "link", "node": "h1", "port": "mlx5_0", "rack": "A1"}
        assert places() == [host | {"peer_node": "l0", "peer_port": "1", "peer_rack": "N1"}]
        for link in ("l0:2", "l0:3"):
            rig.set_link(link, **HALF)
        await monitor.steps(3)
        # It is too early for a repeat, and for the alert to lapse. So only its end can remove it.
        for link in ("l0:1", "l0:2", "l0:3"):
            rig.set_link(link, lanes=4, speed_gbps=400)
        assert monitor.snapshot.incidents[0].lead.subject == ("node", "l0")
        while monitor.snapshot.incidents:
            await monitor.steps()
        await monitor.delivered()
        assert places() == []


def test_a_repeat_moves_an_alert_to_its_new_place(manager):
    sender = receiver("alertmanager", manager.url)
    send(sender, alert(slow_link(), place={"node": "h1"}))
    send(sender, *(alert(slow_link(), place={"node": x}) for x in ("h1b", "l0")))
    assert [each["labels"]["node"] for each in manager.firing()] == ["l0"]


async def test_the_manuals_example_routes_by_rack_and_inhibits_by_node_and_rack(tmp_path):
    (example,) = re.findall(r"```yaml\n(route:.*?)```", (ROOT / "docs/alerts.md").read_text(), re.S)
    rig = Rig(hosts=5).in_racks(h1="A1", h2="B1", h3="A2", h4="A3", h5="A4", l3="B7")

    def alerts():
        ours = (x for x in manager.firing() if x["labels"]["alertname"] == "FabwatchIncident")
        return {
            x["labels"].get("node"): (x["receivers"][0]["name"], x["status"]["state"]) for x in ours
        }

    with Alertmanager(tmp_path, yaml.safe_load(example)) as manager:
        amtool = need("amtool", "prometheus-alertmanager"), f"--alertmanager.url={manager.url}"
        for labels in (("HostDown", "node=h3"), ("RackPowerLost", "rack=A4"), ("HostDown",)):
            output(*amtool, "alert", "add", *labels)
        keys = {"type": "alertmanager", "url": manager.url}
        async with monitoring(rig, tmp_path, keys) as monitor:
            for link in ("l0:1", "l1:2", "l2:3", "l3:4", "l0:5"):
                await monitor.steps(15)
                rig.set_link(link, **HALF)
            await monitor.steps(2)
            await monitor.delivered()
            assert alerts() == {
                "h1": ("on-call", "active"),
                "h2": ("hall-b", "active"),
                "h3": ("on-call", "suppressed"),
                "h4": ("hall-b", "active"),  # By its switch's rack.
                "h5": ("on-call", "suppressed"),
            }
            await until(
                lambda: {x.get("node") for x in manager.pages() if "key" in x} >= {"h1", "h2", "h4"}
            )
        assert {x["node"] for x in manager.pages() if "key" in x} == {"h1", "h2", "h4"}
