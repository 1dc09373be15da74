from collections import Counter
from pathlib import Path

import pytest

from fabwatch.formats.infiniband.ib_names import Namer, parse_node_name_map
from fabwatch.formats.infiniband.ibnetdiscover import parse_ibnetdiscover
from fabwatch.formats.text import decode
from fabwatch.model.topology import HostEntry
from fabwatch.runtime.files import load_node_name_map, load_topology
from fabwatch.util.errors import ParseError

TEXT = (Path(__file__).parents[1] / "fixtures" / "ibnetdiscover.txt").read_text()


def links(text=TEXT, namer=None):
    topology, _ = (namer or Namer()).name(parse_ibnetdiscover(text))
    return {str(link.a): (str(link.b), link.speed_gbps) for link in topology.links}


@pytest.mark.parametrize(
    "saved",
    [TEXT.encode(), TEXT.replace("\t", "").replace("\n", "\r\n").encode(), TEXT.encode("utf-16")],
    ids=["as printed", "tabs lost", "utf-16"],
)
def test_each_cable_once_with_no_aggregation_node(saved):
    assert links(decode(saved)) == {
        "leaf01:1": ("gpu01:mlx5_0", 200),
        "leaf01:2": ("gpu01:mlx5_0/2", 100),
        "leaf01:3": ("MT4123 ConnectX6 Mellanox Technologies-0000000000000030:hca", 100),
        "leaf01:4": ('row "B" #2 lid 9 4xSDR:7', 56),
    }


def test_addresses():
    found = parse_ibnetdiscover(TEXT)
    assert [found.lid(end) for end in ((0x10, 4), (0x20, 2), (0x30, 1), (0x40, 7))] == [1, 3, 0, 5]


def test_the_hosts_table_beats_the_name_map_which_beats_the_description():
    name_map = {0x10: "row1-leaf", 0x20: "mapped", 0x30: "mapped-too"}
    named = links(namer=Namer(name_map, {0x31: HostEntry("gpu02", "mlx5_4")}))
    assert named["row1-leaf:1"][0] == "mapped:mlx5_0"
    assert named["row1-leaf:3"][0] == "gpu02:mlx5_4"


def test_a_guid_keeps_its_real_name_while_it_shows_a_factory_one():
    namer = Namer()
    before = links(namer=namer)
    booting = TEXT.replace("gpu01.example.org mlx5_0", "MT4123 ConnectX6 Mellanox Technologies")
    assert links(booting, namer) == before


def test_a_name_that_repeats_gets_its_guid():
    named = links(TEXT.replace("MT4123 ConnectX6   Mellanox Technologies", "gpu01 mlx5_0"))
    assert named["leaf01:1"][0] == "gpu01-0000000000000020:mlx5_0"
    assert named["leaf01:3"][0] == "gpu01-0000000000000030:mlx5_0"


def test_a_damaged_line_is_named():
    with pytest.raises(ParseError, match="line 6"):
        parse_ibnetdiscover(TEXT.replace('0020"[2]', "0020"))


def test_a_node_name_map():
    text = '# names\n0x10 "leaf #1"  # a comment\n0x20\tplain\n0x30 # none\n'
    assert parse_node_name_map(text) == {0x10: "leaf #1", 0x20: "plain"}
    with pytest.raises(ParseError, match="line 2"):
        parse_node_name_map("0x10 a\nleaf 0x20")


@pytest.mark.parametrize(
    ("name", "switches", "speeds"),
    [
        ("ibnetdiscover/hdr-selene-compute.txt.gz", 666, {200: 12852 - 666}),
        ("ibnetdiscover/ndr-dgx.txt", 40, {400: 1114 - 40}),
        ("ibnetdiscover/hdr-director-putty-log.txt.gz", 400, {200: 8719, 100: 4}),
        ("ibnetdiscover/edr-cs7500-director.txt", 174, {100: 3443 - 174}),
        ("ibnetdiscover/hdr-lab-loopback-lid0.txt", 60, {200: 805, 10: 2}),
        ("ibnetdiscover/mixed-small-lab.txt", 2, {56: 12, 40: 1, 100: 2}),
        ("ibdiagnet/hdr-cs8500.ibnetdiscover", 192, {200: 4080 - 192, 100: 64}),
    ],
)
def test_real_fabrics(samples, name, switches, speeds):
    topology = load_topology(samples / "infiniband" / name)
    assert sum(node.role == "switch" for node in topology.nodes) == switches
    assert Counter(link.speed_gbps for link in topology.links) == speeds
    assert len({str(port) for link in topology.links for port in link[:2]}) == 2 * len(
        topology.links
    )


@pytest.mark.parametrize(("name", "entries"), [("manpage-example.map", 14), ("fabricmon.map", 4)])
def test_real_name_maps(samples, name, entries):
    assert len(load_node_name_map(samples / "infiniband/node-name-map" / name)) == entries
