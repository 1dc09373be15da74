import subprocess
import sys
import zlib
from dataclasses import replace

import pytest
from prometheus_client.parser import text_string_to_metric_families

from fabwatch.model.address_table import Address, AddressType
from fabwatch.model.finding import Subject
from fabwatch.model.job import Job
from fabwatch.model.place import place_labels
from fabwatch.model.snapshot import DaemonHealth
from fabwatch.model.topology import Link, Port, Topology
from fabwatch_exporters.metrics import exposition as prometheus
from fabwatch_exporters.metrics.exposition import Exposition, MetricsSettings
from tests.support.processes import need, samples_of
from tests.support.rig import HALF, Rig, port
from tests.tools import metric_reference

HEALTH = DaemonHealth("1", "default", 10, 0.1)
ODD = '<img src=x> "é\\\n'


def render(rig, ports="auto"):
    return Exposition(MetricsSettings(ports=ports)).render(rig.snapshot, HEALTH).decode()


def by_port(text, name):
    return {f"{x.labels['node']}:{x.labels['port']}": x.value for x in samples_of(text, name)}


def by_group(text, name):
    return {" ".join(x.labels.values()): x.value for x in samples_of(text, f"fabwatch_{name}")}


def scraper(rig):
    """It has scraped once, so totals count from here."""
    exposition = Exposition(MetricsSettings(ports="none"))
    exposition.render(rig.step().snapshot, HEALTH)
    return lambda: exposition.render(rig.snapshot, HEALTH).decode()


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
    text = render(rig.step(2))
    samples = [x for family in text_string_to_metric_families(text) for x in family.samples]
    assert {x.name for x in samples if ODD in x.labels.values()} >= {
        "fabwatch_link_info",
        "fabwatch_incident_info",
        "fabwatch_workload_gpus",
    }


def test_a_name_that_is_not_unicode_does_not_spoil_the_scrape():
    rig = Rig()
    rig.plan = Topology((), (Link(Port("bad\udcff", "1"), Port("l0", "1")),))
    assert by_port(render(rig.step()), "fabwatch_link_info")["bad?:1"] == 1


def test_a_link_is_named_as_in_its_incident():
    rig = Rig().step()
    rig.plan = replace(rig.plan, links=rig.plan.links[1:])
    rig.bounce("s1:2", 2)
    rig.bounce("l2:3", 2)
    text, wiring = render(rig.step()), rig.snapshot.wiring
    links = [x.labels for x in samples_of(text, "fabwatch_link_info")]
    assert sorted(tuple(x.values()) for x in links) == sorted(
        tuple(name for end in wiring.ends(link) for name in wiring.ports[end][:2])
        for link in wiring.links
    )
    incidents = samples_of(text, "fabwatch_incident_info")
    assert len(incidents) == 2
    ends = ("node", "port", "peer_node", "peer_port")
    assert all({name: x.labels[name] for name in ends} in links for x in incidents)
    actions = [x.labels for x in samples_of(text, "fabwatch_incident_action_info")]
    assert actions == [{"key": x.key, "action": x.lead.action} for x in rig.snapshot.incidents]


def test_an_incident_is_labelled_with_its_subjects_node_and_rack():
    rig = Rig().in_racks(h1="A1", l0="N1", l3="N3").step()
    rig.set_link("l0:1", **HALF)
    rig.step(20).power_off("l3")
    found = samples_of(render(rig.step(3)), "fabwatch_incident_info")
    names = "subject", "node", "rack", "peer_node", "peer_rack"
    assert {tuple(x.labels[name] for name in names) for x in found} == {
        ("link", "h1", "A1", "l0", "N1"),
        ("node", "l3", "N3", "", ""),
    }


@pytest.mark.parametrize(
    ("subject", "expected"),
    [
        (("module", "MT2301 in l0"), {"node": "l0", "rack": "N1"}),
        (("board", "2 of l0"), {"node": "l0", "rack": "N1"}),
        (("node", "h1 GPUs"), {"node": "h1", "rack": "A1"}),
        (("node", "h2 adapters"), {"node": "h2", "rack": "A2"}),
        (("rack", "N1"), {"rack": "N1"}),
        (("nodes", "h1 and others"), {}),
        (("source", "ufm"), {"source": "ufm"}),
    ],
)
def test_a_part_is_placed_at_its_node(subject, expected):
    rig = Rig().in_racks(h1="A1", h2="A2", l0="N1").step()
    rig.set_link("l0:1", **HALF)
    lead = replace(rig.step(2).incident.lead, subject=Subject(*subject))
    place = place_labels(replace(rig.incident, findings=(lead,)), rig.snapshot.wiring)
    assert place == {"subject": subject[0], **expected}


def test_a_ports_info_follows_its_lid():
    rig, exposition = Rig(), Exposition(MetricsSettings())
    for lid in (7, 9):
        guid = Address(AddressType.GUID, 0xA088C20300000001)
        rig.addresses = {"h1:mlx5_0": [guid, Address(AddressType.LID, lid)]}
        text = exposition.render(rig.step().snapshot, HEALTH).decode()
        info = {
            x.labels["node"] + x.labels["port"]: x.labels
            for x in samples_of(text, "fabwatch_port_info")
        }
        own = {"node": "h1", "port": "mlx5_0", "role": "host", "peer_node": "l0", "peer_port": "1"}
        assert info["h1mlx5_0"] == own | {"guid": "0xa088c20300000001", "lid": str(lid)}
        assert not info["l01"].keys() & {"guid", "lid"}


def test_the_ports_shown_follow_the_incidents():
    rig, exposition = Rig().step(), Exposition(MetricsSettings(ports="incidents"))
    assert b"fabwatch_port_" not in exposition.render(rig.snapshot, HEALTH)
    rig.bounce("l0:1")
    text = exposition.render(rig.step().snapshot, HEALTH).decode()
    assert set(by_port(text, "fabwatch_port_up")) == {"l0:1", "h1:mlx5_0"}
    assert set(by_port(text, "fabwatch_link_info")) == {"h1:mlx5_0"}


def test_the_default_shows_only_the_most_urgent_links_of_a_large_fabric(monkeypatch):
    monkeypatch.setattr(prometheus, "MAX_AUTO_PORTS", 2)
    rig = Rig().step()
    rig.bounce("l0:1")
    rig.bounce("l1:2", 2)
    assert set(by_port(render(rig.step()), "fabwatch_port_up")) == {"l1:2", "h2:mlx5_1"}


def test_switches_and_tiers_have_totals_with_no_port_shown():
    rig = Rig()
    scrape = scraper(rig)
    for name, sent in {"h1:mlx5_0": 1, "l0:1": 20, "l0:51": 300, "s2:4": 4000}.items():
        rig.add(name, tx_bytes=sent)
    rig.step()
    text = scrape()
    switches = {"l0": 320, "l1": 0, "l2": 0, "l3": 0, "s1": 0, "s2": 4000}
    assert by_group(text, "switch_tx_bytes_total") == switches
    assert by_group(text, "tier_tx_bytes_total") == {"scale-out host": 21, "scale-out 1-2": 4300}
    assert by_group(text, "tier_ports_up") == {"scale-out host": 32, "scale-out 1-2": 16}
    assert by_group(scrape(), "switch_tx_bytes_total") == switches


def test_a_group_shows_its_worst_port_and_nothing_that_no_port_reports():
    rig = Rig()
    rig.set("l0:1", rx_power_dbm=-3, temperature_celsius=60)
    rig.set("l0:2", rx_power_dbm=1, temperature_celsius=40)
    rig.rate("l1:51", rx_errors=0)
    text = render(rig.step(2), "none")
    assert by_group(text, "switch_min_rx_power_dbm") == {"l0": -3}
    assert by_group(text, "tier_max_temperature_celsius") == {"scale-out host": 60}
    assert by_group(text, "switch_rx_errors_total") == {"l1": 0}


def test_a_total_keeps_what_a_recabled_port_had_counted():
    rig = Rig()
    scrape = scraper(rig)
    rig.add("l0:1", tx_bytes=500)
    rig.step()
    scrape()
    kept = [x for x in rig.plan.links if port("l0:1") not in x[:2]]
    rig.plan = replace(rig.plan, links=(*kept, Link(port("l0:1"), port("s1:9"))))
    rig.add("l0:1", tx_bytes=7)
    rig.step()
    assert by_group(scrape(), "tier_tx_bytes_total") == {"scale-out host": 500, "scale-out 1-2": 7}


def test_ports_that_appear_later_join_their_groups():
    rig = Rig()
    scrape = scraper(rig)
    for name in ("lone:1", "h1:gpu0/link0"):
        rig.peer[name], rig.gauges[name], rig.counters[name] = name, {}, {"tx_bytes": 99}
        rig.rate(name, tx_bytes=1)
    rig.step(2)
    tiers = by_group(scrape(), "tier_tx_bytes_total")
    assert tiers["scale-out unknown"] == 60
    assert tiers["scale-up inside"] == 60


def test_promtool_accepts_every_metric():
    argv = [need("promtool", "prometheus"), "check", "metrics"]
    text = metric_reference.every_metric()
    done = subprocess.run(argv, input=text, capture_output=True, text=True)
    assert done.returncode == 0
    assert done.stdout + done.stderr == ""


@pytest.mark.slow
def test_the_reference_is_current():
    page = metric_reference.PAGE.read_text()
    assert metric_reference.updated(page) == page, "run python -m tests.tools.metric_reference"


@pytest.mark.slow
def test_a_scrape_imports_no_pandas():
    script = """
import sys
from fabwatch.model.snapshot import DaemonHealth
from fabwatch_exporters.metrics.exposition import Exposition, MetricsSettings
from tests.support.rig import HALF, Rig
rig = Rig().step()
rig.set_link("l0:1", **HALF)
rig.silent.add("l0:2")
text = Exposition(MetricsSettings()).render(rig.step(30).snapshot, DaemonHealth("1", "a", 60, 0))
assert b"fabwatch_incident_info" in text and "pandas" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("parallel", [False, True])
def test_each_zipped_text_is_one_gzip_member_with_the_latest_series(parallel, monkeypatch):
    monkeypatch.setattr(prometheus, "MAX_AUTO_PORTS", 0 if parallel else 10_000)
    settings = MetricsSettings(ports="all")
    rig, zipping, plain = Rig(), Exposition(settings), Exposition(settings)

    def check():
        snapshot = rig.step().snapshot
        unzipper = zlib.decompressobj(31)  # It reads one member, and checks the CRC and the size.
        unzipped = unzipper.decompress(zipping.render(snapshot, HEALTH, zipped=True))
        assert (unzipper.eof, unzipper.unused_data) == (True, b"")
        start = b"# HELP fabwatch_ports "  # The process's own figures come before this.
        assert unzipped.partition(start)[2] == plain.render(snapshot, HEALTH).partition(start)[2]
        return unzipped

    check()
    check()
    rig.set_link("l0:1", **HALF)
    assert by_port(check().decode(), "fabwatch_port_lanes")["l0:1"] == HALF["lanes"]
    rig = Rig(hosts=6)  # Its `info` series have the same values, under other labels.
    assert b'node="h6"' in check()
