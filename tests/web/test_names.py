"""Every name that the product prints is one that it accepts."""

import random

import numpy as np
import pytest

from fabwatch.engine.engine import Engine
from fabwatch.model.address_table import Address, AddressType
from fabwatch.model.batch import Batch, Row, SourceInfo
from fabwatch.model.names import links_of
from fabwatch.model.snapshot import Inputs
from fabwatch.model.topology import Circuit, Details, Link, Node, Port, Role, Topology
from fabwatch.model.wiring import covered
from fabwatch.util.errors import InputError, NotFoundError
from fabwatch.web.controls import new_silence
from fabwatch.web.requests import SilenceBody
from tests.support.rig import START, Rig, rules
from tests.support.stage import Stage

NODES = (
    "MF0;sw {}/U1",
    "MF0;sw{}:MQM9700/U1",
    "gpu{}.east.example",
    "gpu{}",
    "sw[{}-9]",
    "sw{}*",
    "sw{}?",
    "a,b{}",
    "S-0002c9030000000{}",
    "10.0.0.{}",
    "fe80::{}",
    'sw "{}"',
    "Növa {} (spare)",
    "switch {}",
)
PORTS = "{}", "et-0/0/1:{}", "Ethernet1/{}", "mlx5_{}", "Port {}", "0000:1a:00.{}"
LABELS = "C-005{}", "#{}/A", "cable {}", "[{}]", "77{}", "x:{} y"
RACKS = "N03", "Row 2, rack 7", "R[1-2]", "r*"


def snapshot_of(nodes, links):
    plan = Topology(tuple(nodes), tuple(links))
    rows = [Row(port, gauges={"up": 1}) for link in links for port in link[:2]]
    batch = Batch.from_rows(SourceInfo("test"), START, rows, plan)
    return Engine(rules(), 60).step(START, [batch], Inputs(plan))[0]


def awkward_fabric(seed):
    pick = random.Random(seed)
    names = pick.sample([x.format(n) for x in NODES for n in (1, 2)], 12)
    ports = [
        Port(
            name, style.format(n), 0x0002C90400000000 + place, n, pick.choice([None, f"{n + 4}/2"])
        )
        for place, name in enumerate(names)
        for style in [pick.choice(PORTS)]
        for n in (1, 2, 3)
    ]
    pick.shuffle(ports)
    labels = pick.sample([x.format(n) for x in LABELS for n in (1, 2, 3)], 18)
    links = [
        Link(a, b, cable=label, circuit=pick.choice([None, Circuit("ocs 1", label, "9")]))
        for a, b, label in zip(ports[::2], ports[1::2], labels, strict=True)
    ]
    return snapshot_of([Node(x, Role.SWITCH, pick.choice(RACKS)) for x in names], links)


def printed_names(wiring):
    """Yield each name with the ports that it was printed for."""
    for index, port in enumerate(wiring.ports):
        cable = wiring.cables[wiring.link_of[index]]
        names = [str(port), port.identity, wiring.place(index), wiring.link_name(index)]
        names += wiring.cable_name(index), " ↔ ".join(map(wiring.place, wiring.ends(index)))
        names += [cable.cable, cable.circuit, port.label and f"{port.node}:{port.label}"]
        yield from ((str(name), [index]) for name in names if name)
    for index, node in enumerate(wiring.nodes):
        ports = wiring.ports_of(index)
        guid = wiring.ports[ports[0]].to_json()["guid"]
        yield from ((x, ports) for x in (node.name, f"{node.name} (rack {node.rack})", guid))
        ports = [x for x in range(len(wiring)) if wiring.details(x, {}).rack == node.rack]
        yield from ((x, ports) for x in (node.rack, f"rack {node.rack}"))


def silenced(snapshot, *names):
    silence = new_silence(snapshot, SilenceBody(nodes=names, duration=60), snapshot.time)
    return set(snapshot.wiring.link_of[np.flatnonzero(covered(snapshot.wiring, silence.patterns))])


@pytest.mark.parametrize("seed", range(20))
def test_every_printed_name_means_the_thing_printed(seed):
    snapshot = awkward_fabric(seed)
    for name, ports in printed_names(snapshot.wiring):
        links = set(snapshot.wiring.link_of[ports])
        assert set(links_of(snapshot, name)) == links, name
        assert silenced(snapshot, name) == links, name


@pytest.fixture(scope="module")
def clashing():
    nodes = [Node(x, rack="N03") for x in ("N03", "gpu1.east", "gpu1.west", "sw[1-2]")]
    ends = ("N03", "gpu1.east"), ("gpu1.west", "sw[1-2]"), ("N03", "sw[1-2]")
    links = [
        Link(Port(a, str(n)), Port(b, str(n)), cable=f"C-{n}") for n, (a, b) in enumerate(ends, 1)
    ]
    return snapshot_of(nodes, links)


@pytest.mark.parametrize(
    ("name", "choices"),
    [("N03", {"node N03": 2, "rack N03": 3}), ("gpu1", {"node gpu1.east": 1, "node gpu1.west": 1})],
)
def test_an_ambiguous_name_is_refused_with_names_that_work(clashing, name, choices):
    for take in (links_of, silenced):
        with pytest.raises(InputError, match=f"ambiguous; write one of {str([*choices])[1:-1]}"):
            take(clashing, name)
        assert {x: len(take(clashing, x)) for x in choices} == choices


def test_the_routes_share_the_names(clashing, tmp_path):
    with Stage(tmp_path, clashing) as stage:
        for name, links in {"rack n03": 3, "sw[1-2]": 2, "N03:3 <-> sw[1-2]:3": 1}.items():
            assert stage.ask("what-if", target=name)[1]["links"] == links
        assert stage.ask("link", name="GPU1.east:1")[1]["link"]["cable"] == "C-1"
        assert "has 3 links; choose one" in stage.ask("link", name="rack N03")[1]["error"]
        assert "put quotes round" in stage.ask("what-if", target="rack")[1]["error"]


def test_a_line_of_names_is_split_and_each_must_match(clashing):
    line = 'cable C-1 gpu1.west:2 ↔ sw[1-2]:2 "sw[1-2]:3"'
    assert len(silenced(clashing, line)) == 3
    with pytest.raises(NotFoundError, match="'C-9'"):
        silenced(clashing, "C-1 C-9")
    with pytest.raises(InputError, match="give from 1"):
        silenced(clashing, " ")


def test_a_domain_a_port_guid_and_a_rack_that_only_a_gpu_knows():
    rig = Rig()
    rig.details["h2:mlx5_0"] = Details(rack="NVL-7")
    rig.addresses["h3:mlx5_0"] = [Address(AddressType.GUID, 0x0002C90300001234)]
    snapshot = rig.step().snapshot
    assert links_of(snapshot, "h1.example.com:mlx5_0") == links_of(snapshot, "l0:1")
    assert links_of(snapshot, "0002:c903:0000:1234") == links_of(snapshot, "l0:3")
    assert links_of(snapshot, "rack NVL-7") == links_of(snapshot, "h2")


def test_a_typo_in_a_list_with_commas_is_refused_and_a_gap_in_a_range_is_not():
    snapshot = Rig().step().snapshot

    def silence(names):
        return new_silence(snapshot, SilenceBody(nodes=(names,), duration=60), START)

    assert {"h1", "h2", "l0"} <= set(silence("h[1-2,99],l0").patterns)
    with pytest.raises(NotFoundError, match="matches 'hx'"):
        silence("h1,hx")
