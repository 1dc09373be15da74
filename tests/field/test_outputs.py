"""What the outputs say of incidents that are wider than a link, and of bad readings."""

import pytest

from fabwatch.cli.status import status_lines
from fabwatch.engine.engine import Engine
from fabwatch.model.alert import Alert, AlertType
from fabwatch.model.snapshot import DaemonHealth, Inputs
from fabwatch.model.source_health import SourceHealth
from fabwatch.model.wording import shared_part
from fabwatch.report.hardware import work_list
from fabwatch_exporters.metrics.exposition import Exposition, MetricsSettings
from fabwatch_exporters.receivers.message import message
from tests.support.field import Field
from tests.support.rig import START, rules
from tests.support.stage import Stage


def a_module(field):
    field.serials = {"l0:1": "MT1234", "l0:2": "MT1234"}
    for minute in (10, 14, 18):
        field.outage(["l0:1", "l0:2"], minute, minute)


def hosts(field):
    field.power_off(field.hosts[:4], 10)


def the_room(field):
    field.with_optics().gauge("temperature_celsius")[field.during(15)] += 26


def the_fabric(field):
    field.outage(field.names, 10)


def a_job(field):
    field.rate("tx_stall_seconds")[field.during(10), field.ports(*field.hosts[:8])] = 0.3


def a_rail_map(field):
    for host in ("h2", "h3"):
        field.load[:, field.ends(f"{host}:mlx5_0")] *= 2
        field.load[:, field.ends(f"{host}:mlx5_1")] = 0


@pytest.mark.parametrize(
    ("arrange", "part"),
    [
        (a_module, "module MT1234 in l0"),
        (hosts, "h1 and others"),
        (the_room, "the room"),
        (the_fabric, "the fabric"),
        (a_job, "job first"),
        (a_rail_map, "job first"),
    ],
)
def test_each_output_names_the_part(tmp_path, arrange, part):
    field = Field(hours=0.5)
    arrange(field)
    snapshot = field.run().last
    (incident,) = snapshot.incidents
    document, health = incident.to_json(), DaemonHealth("1", "default", 60, 0.1)
    assert shared_part(document) == part
    node = "l0" if arrange is a_module else part  # Alerts are routed by the node that holds it.
    assert f'node="{node}"'.encode() in Exposition(MetricsSettings()).render(snapshot, health)
    with Stage(tmp_path, snapshot) as stage:
        assert stage.ask("views/incident", id=incident.id)[1]["title"].lower() == part.lower()
        for view in ("views/overview", "views/map", "views/jobs", "report"):
            assert stage.ask(view)[0] == 200
        assert stage.ask("check", host="h1")[0] == 200
    (item,) = work_list([document])
    assert item["far_end"] is None
    text = message(Alert("1", AlertType.OPENED, 0, "default", document)).lines
    assert not any(line.startswith("Where") and "↔" in line for line in text)


def test_bad_readings_count_against_their_collector(tmp_path):
    field, engine = Field(hosts=4, hours=0.2), Engine(rules(), 60)
    field.totals["link_downs"][5, :3] = 0
    assert list(field.analyze(tmp_path)["bad_readings"].values()) == [{"zero": 3}]
    inputs = Inputs(field.plan, sources=tuple(SourceHealth(x, START, START) for x in ("mqtt", "m")))
    for now, batch in zip(field.times.tolist(), field.batches("mqtt/sysfs"), strict=True):
        snapshot, _ = engine.step(now, [batch], inputs)
    with Stage(tmp_path, snapshot) as stage:
        sources = stage.ask("sources")[1]["sources"]
        status = {x: stage.ask(x)[1] for x in ("impact", "health")} | {"sources": sources}
        metrics = Exposition(MetricsSettings()).render(snapshot, stage.health)
    assert [each["bad_readings"]["zero"] for each in sources] == [3, 0]
    assert b'fabwatch_source_bad_readings_total{reason="zero",source="mqtt"} 3.0' in metrics
    status |= {"links_ignored": 0, "testing": []}
    status |= {"links": 16, "links_unseen": 0, "unresolved": 0, "subnets": [], "incidents": []}
    status |= {"actions": [], "breaker": snapshot.breaker.to_json()}
    lines = [line.text for line in status_lines(status)]
    assert lines[-2:] == ["Source mqtt: up; 3 bad readings left out (zero 3)", "Source m: up"]
