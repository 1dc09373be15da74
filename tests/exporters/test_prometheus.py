import pytest
from prometheus_client.parser import text_string_to_metric_families

from fabwatch.model.job import Job
from fabwatch.model.snapshot import DaemonHealth
from fabwatch.model.topology import Link, Port, Topology
from fabwatch.web import page
from fabwatch_exporters.prometheus import Exposition, MetricsSettings
from tests.support.processes import samples_of
from tests.support.rig import Rig

HEALTH = DaemonHealth("1", "default", 0.1, ())
ODD = '<img src=x> "é\\\n'


def render(rig, ports="auto"):
    return Exposition(MetricsSettings(ports=ports)).render(rig.snapshot, HEALTH).decode()


def by_port(text, name):
    return {f"{x.labels['node']}:{x.labels['port']}": x.value for x in samples_of(text, name)}


def test_values_are_in_base_units_and_what_is_unknown_is_absent():
    rig = Rig()
    rig.rate("l0:1", tx_bytes=1e9, corrected_bits=400, tx_stall_seconds=0.25)
    text = render(rig.step(3))
    assert by_port(text, "fabwatch_port_tx_bytes_total")["l0:1"] == 120e9
    assert by_port(text, "fabwatch_port_fec_corrections_total") == {"l0:1": 48000}
    assert by_port(text, "fabwatch_port_tx_stall_seconds_total") == {"l0:1": pytest.approx(30)}
    assert by_port(text, "fabwatch_port_raw_ber_ratio") == {
        "l0:1": pytest.approx(1e-9, rel=1e-6, abs=0)
    }
    assert by_port(text, "fabwatch_port_speed_bytes_per_second")["l0:1"] == 50e9


def test_the_cost_is_exported_for_the_cluster_the_job_and_the_incident():
    rig = Rig(jobs=(Job("train", ("h1", "h2"), 130, comm_share=0.3),)).step()
    rig.set_link("l0:1", speed_gbps=200)
    text = render(rig.step(11))
    for scope in ("", "workload_", "incident_"):
        (sample,) = samples_of(text, f"fabwatch_{scope}gpu_lost_seconds_total")
        assert sample.value == pytest.approx(30 * 600)
    assert samples_of(text, "fabwatch_gpus_lost")[0].value == pytest.approx(30)


@pytest.mark.parametrize(("choice", "count"), [("all", 48), ("incidents", 2), ("none", 0)])
def test_which_ports_have_series(choice, count):
    rig = Rig().step()
    rig.bounce("l0:1")
    assert len(samples_of(render(rig.step(), choice), "fabwatch_port_up")) == count


def test_any_name_stays_text():
    rig = Rig(jobs=(Job(ODD, (ODD, "h2"), 8),))
    rig.plan = Topology((), (Link(Port(ODD, ODD), Port("l0", "1"), cable=ODD),))
    rig.step().add("l0:1", link_downs=2)
    text = render(rig.step())
    samples = [x for family in text_string_to_metric_families(text) for x in family.samples]
    assert {x.name for x in samples if ODD in x.labels.values()} >= {
        "fabwatch_link_info",
        "fabwatch_incident_info",
        "fabwatch_workload_gpus",
    }
    html = page.render(rig.snapshot, HEALTH).decode()
    assert "<img" not in html
    assert "&lt;img src=x&gt;" in html
