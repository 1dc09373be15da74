from collections import Counter

import numpy as np
import pytest

from fabwatch.emulator.link_physics import wrong_symbols
from fabwatch.emulator.shapes import build_fabric
from fabwatch.engine.engine import Engine
from fabwatch.model.batch import MISSING
from fabwatch.model.snapshot import Inputs
from fabwatch.util.errors import InputError
from tests.emulator.emulating import emulator, rise, row, run
from tests.support.rig import rules


@pytest.mark.parametrize(
    ("name", "nodes", "links"),
    [
        ("default", {"node": 127, "leaf": 32, "spine": 16}, 2040),
        ("three-level", {"node": 512, "leaf": 128, "spine": 128, "core": 64}, 3 * 4096),
    ],
)
def test_fat_trees_are_rail_optimised_and_use_each_port_once(name, nodes, links):
    topology = build_fabric(name).topology
    assert Counter(node.name.rstrip("0123456789") for node in topology.nodes) == nodes
    ports = {port for link in topology.links for port in link[:2]}
    assert len(ports) == 2 * len(topology.links) == 2 * links
    assert max(int(port.port) for port in ports if port.port.isdecimal()) <= 64
    rails = {(x.b.node, x.a.port) for x in topology.links if x.a.node.startswith("node")}
    assert len(rails) == nodes["leaf"]


@pytest.mark.parametrize("name", ["huge", "hosts=5000", "hosts=1", "rails=5", "levels=4"])
def test_a_fabric_that_cannot_be_built_is_explained(name):
    with pytest.raises(InputError, match=name):
        build_fabric(name)


def test_a_seed_fixes_the_run():
    one, same, other = (rise(run(emulator(seed=seed), 3), "corrected_bits") for seed in (1, 1, 2))
    assert np.array_equal(one, same)
    assert not np.array_equal(one, other)


@pytest.mark.parametrize("fabric", ["small", "hosts=48,rails=2,radix=8,levels=3"])
def test_traffic_follows_the_jobs_and_is_conserved(fabric):
    emulated = emulator(fabric=fabric, job=[{"name": "a", "nodes": "node[001-012]"}])
    batches, wiring = run(emulated, 20), emulated.fabric.wiring
    sent, received = rise(batches, "tx_bytes"), rise(batches, "rx_bytes")
    assert np.array_equal(sent, received[wiring.far])
    busy, idle = (sent[row(batches[0], f"{host}:mlx5_0")] for host in ("node001", "node013"))
    assert 0 < idle < 1e-6 * busy  # An idle link carries only management packets.
    assert sent[wiring.levels[wiring.node_of] == wiring.levels.max()].sum() > 0
    switches = ~wiring.is_host
    into, out_of = (np.bincount(wiring.node_of, each)[switches] for each in (received, sent))
    np.testing.assert_allclose(into, out_of, rtol=0.03)


def test_counters_stick_at_their_real_widths():
    where = {"start": "1m", "node": "node001", "port": "mlx5_1"}
    flap = {"kind": "flap", "every": "2s", "down_for": "1s"} | where
    last = run(emulator(flap), 15)[-1]
    assert last.counters["link_downs"].raw[row(last, "leaf02:1")] == 255
    assert last.counters["symbol_errors"].raw.max() <= 65535


def test_a_reboot_is_silent_then_reset_and_bounces_its_links_three_times():
    batches = run(emulator({"kind": "reboot", "start": "90s", "node": "node016"}), 10)
    host, leaf = row(batches[0], "node016:mlx5_0"), row(batches[0], "leaf05:8")
    assert batches[4].counters["rx_bits"].raw[host] == MISSING
    assert batches[8].counters["rx_bits"].raw[host] == 0
    assert rise(batches, "link_downs")[leaf] == 3


def test_temperature_and_ber_follow_the_day():
    emulated = emulator()
    warm, cool = (emulated.sample(hour * 3600.0) for hour in (6, 18))
    swing = warm.gauges["temperature_celsius"] - cool.gauges["temperature_celsius"]
    assert swing.mean() == pytest.approx(6, abs=0.1)


def test_bursts_match_the_published_codeword_error_ratio():
    assert wrong_symbols(1e-6)[-1] == pytest.approx(7e-18, rel=0.1, abs=0)


def test_the_truth_lists_what_has_begun():
    fault = {"kind": "degraded", "node": "leaf01", "port": 9, "duration": "1m"}
    emulated = emulator(fault | {"start": "1m"}, fault | {"start": "1h"})
    run(emulated, 5)
    (truth,) = emulated.truth()
    assert truth["kind"] == "degraded"
    assert truth["harmless"] is False
    assert truth["end"] == "1970-01-01T00:02:00Z"
    assert truth["ports"] == [{"node": "leaf01", "port": "9"}, {"node": "spine01", "port": "1"}]


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ({"node": "nope"}, "not in the fabric"),
        ({"node": "leaf01", "port": 99}, "no cable in port 99"),
        ({"job": "nope"}, "no hosts for job"),
    ],
)
def test_a_fault_with_nowhere_to_go_is_explained(where, message):
    with pytest.raises(InputError, match=message):
        emulator({"kind": "flap", "start": 0} | where)


@pytest.mark.parametrize(
    ("name", "media", "has", "lacks"),
    [
        ("roce", {"optical": 1024}, "fec_bin3", "tx_wait_ticks"),
        ("dragonfly", {"optical": 360, "copper": 252}, "tx_wait_ticks", "fec_bin3"),
        ("nvl72", {"copper": 1296}, "tx_wait_ticks", "ecn_marks"),
        ("two-sites", {"optical": 256, "coherent": 8}, "tx_wait_ticks", "ecn_marks"),
    ],
)
def test_the_other_fabrics_carry_traffic_on_every_medium(name, media, has, lacks):
    emulated = emulator(fabric=name, job=[{"name": "all", "nodes": "node[001-018]"}])
    batches, wiring = run(emulated, 2), emulated.fabric.wiring
    assert Counter(link.medium for link in emulated.cabling.links) == media
    assert has in batches[0].counters
    assert lacks not in batches[0].counters
    for medium in media:
        assert rise(batches, "tx_bytes")[wiring.has_medium[medium]].any()
    assert np.isnan(batches[0].gauges["rx_power_dbm"][wiring.has_medium["copper"]]).all()


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ({"kind": "miswired"}, ("miswired", "warning")),
        ({"kind": "imbalance", "ratio": 20, "job": "llm-pretrain"}, ("imbalance", "info")),
        ({"kind": "link_errors", "links": 4, "start": "5m"}, ("link_errors", "warning")),
    ],
    ids=["miswired", "imbalance", "shared"],
)
def test_faults_of_several_links_are_found_as_one_incident(fault, expected):
    emulated, engine = emulator(fault, fabric="default"), Engine(rules(), 60)
    for batch in run(emulated, 15):
        snapshot, _ = engine.step(
            batch.time, [batch], Inputs(emulated.fabric.topology, emulated.jobs)
        )
    (incident,), (truth,) = snapshot.incidents, emulated.truth()
    assert (incident.kind, incident.severity) == expected
    assert {x[:2] for x in incident.ports} == {(x["node"], x["port"]) for x in truth["ports"]}
