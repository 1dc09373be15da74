"""The traces that the other tests here start from have nothing wrong with them."""

import pytest

from tests.support.field import Field

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("hosts", "interval", "hours"), [(4, 5, 0.5), (16, 60, 3), (64, 300, 12)])
def test_a_healthy_fabric_has_no_incident(hosts, interval, hours):
    field = Field(hosts=hosts, interval=interval, hours=hours).with_optics().with_fec()
    field.lag = field.random.uniform(0, interval / 2, len(field.names))
    assert field.run(restart_at=15).incidents == []


def test_a_healthy_trace_passes_analyze(tmp_path):
    report = Field().with_optics().with_fec().analyze(tmp_path)
    assert (report["incidents"], report["warnings"]) == ([], [])


def test_a_dead_host_is_seen_by_the_daemon_and_by_analyze(tmp_path):
    field = Field()
    field.power_off(["h3"], 30)
    assert [kind for kind, _ in field.run().warned] == ["node_down"]
    assert [each["kind"] for each in field.analyze(tmp_path)["incidents"]] == ["node_down"]
