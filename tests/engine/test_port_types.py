"""A port's type comes from its source. Its name counts only where a format states no type."""

import json
import struct

import numpy as np
import pytest

from fabwatch.engine.ingest.port_index import PortIndex
from fabwatch.formats import agent_report
from fabwatch.model.batch import Batch, SourceInfo
from fabwatch.model.state_codec import StateCodec
from fabwatch.model.topology import Link, Port, PortType, Tier, Topology, port_from_name
from fabwatch.offline.inspection import inspect
from fabwatch.store import migrations
from fabwatch.util.errors import ParseError

MISLEADING = ("slot1/pcie", "gpu0/link1", "eth0")
HEAD = agent_report.Head(run=1, sequence=1, sent=1, wall=1, interval=10)


def read(ports, index=None):
    index = index or PortIndex()
    index.select(Batch(SourceInfo("source"), tuple(ports), 0))
    return index.wiring()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gpu0/link17", PortType.NVLINK),
        ("gpu7/links", PortType.NVLINK),
        ("gpu0/pcie", PortType.PCIE),
        ("mlx5_0/pcie", PortType.PCIE),
        ("mlx5_0/2", PortType.ADAPTER),
        ("HCA-1", PortType.ADAPTER),
        ("Eth1/1", PortType.NETWORK),
        ("17", PortType.NETWORK),
    ],
)
def test_the_naming_convention(name, expected):
    assert port_from_name("node", name) == Port("node", name, type=expected)


@pytest.mark.parametrize("name", MISLEADING)
def test_a_switch_port_is_a_network_port_whatever_its_name(tmp_path, name):
    update = {"Path": f"interfaces/interface[name={name}]/state/oper-status", "values": {"x": "UP"}}
    (path := tmp_path / "gnmi.json").write_text(
        json.dumps({"source": "leaf1:6030", "timestamp": 10**18, "updates": [update]})
    )
    wiring = read(inspect(path, 0).ports)
    assert wiring.ports == (Port("leaf1", name, type=PortType.NETWORK),)
    assert not wiring.inside_host[0]
    assert not wiring.is_pcie(0)
    assert not wiring.on_host[0]
    assert wiring.tier(0) is Tier.SCALE_OUT


def test_an_nvlink_needs_no_conventional_name():
    wiring = read([Port("h1", "7", type=PortType.NVLINK)])
    assert wiring.inside_host[0]
    assert wiring.on_host[0]
    assert wiring.tier(0) is Tier.SCALE_UP


@pytest.mark.parametrize("name", MISLEADING)
def test_a_source_corrects_a_guess_and_the_port_stays_the_same(name):
    index = PortIndex()
    index.find(guess := port_from_name("leaf1", name))
    index.wiring()
    (port,) = read([Port("leaf1", name)], index).ports
    assert port.type is PortType.NETWORK
    assert port.identity == guess.identity


def test_ports_stored_without_a_type_keep_the_one_that_their_names_gave():
    names = "gpu0/link1", "gpu0/pcie", "mlx5_0", "17"
    stored = {
        "engine/ports/ports.json": [["h1", name, None, None, None] for name in names],
        "engine/ports/plan/nodes.json": [["h1", "host", None, False, None]],
    }
    arrays = {name: np.frombuffer(json.dumps(x).encode(), np.uint8) for name, x in stored.items()}
    migrations.CHECKPOINT[0](arrays)
    index = PortIndex()
    index.sync_state(StateCodec(arrays, loading=True, at="engine/ports/"))
    assert [port.type for port in index.wiring().ports] == ["nvlink", "pcie", "adapter", "network"]
    assert index.wiring().tier(0) is Tier.SCALE_UP


def sent_layout(*ports):
    batch = Batch(SourceInfo("source"), ports, 0, topology=Topology((), (Link(*ports),)))
    part = agent_report.pack("kind", batch, np.zeros(2, np.uint64))
    end = 4 + struct.unpack_from("<I", part)[0]
    return json.loads(part[4:end]), part[end:]


def received(layout, numbers):
    text = json.dumps(layout).encode()
    report = agent_report.encode(HEAD, [struct.pack("<I", len(text)) + text + numbers])
    return agent_report.decode(report, {})[1][0].layout


def test_an_agent_reports_the_types_of_its_ports():
    ports = Port("leaf1", "slot1/pcie"), Port("h1", "7", type=PortType.NVLINK)
    layout = received(*sent_layout(*ports))
    assert layout.ports == ports
    assert layout.topology.links == (Link(*ports),)


def test_an_older_daemon_finds_the_five_items_that_it_expects_in_each_port():
    layout, _ = sent_layout(Port("h1", "7", type=PortType.NVLINK), Port("s1", "1"))
    (link,) = layout["topology"][1]
    assert layout["ports"] == [["h1", "7", None, None, None], ["s1", "1", None, None, None]]
    assert [link["a"], link["b"]] == layout["ports"]


def test_the_ports_of_an_older_agent_are_typed_by_name():
    layout, numbers = sent_layout(Port("h1", "gpu0/link1"), Port("h1", "gpu0/pcie"))
    del layout["port_types"]
    assert [port.type for port in received(layout, numbers).ports] == ["nvlink", "pcie"]


def test_a_report_with_too_few_types_is_refused():
    layout, numbers = sent_layout(Port("h1", "1"), Port("h1", "2"))
    with pytest.raises(ParseError, match="one type for each port"):
        received(layout | {"port_types": ["pcie"]}, numbers)
