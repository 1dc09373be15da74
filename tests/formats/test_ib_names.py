import re
from pathlib import Path

import pytest

from fabwatch.formats.infiniband.ib_names import HostPattern, Namer
from fabwatch.formats.infiniband.ibnetdiscover import parse_ibnetdiscover
from fabwatch.formats.settings_file import validate
from fabwatch.model.settings import Settings
from fabwatch.model.topology import HostEntry
from fabwatch.runtime.files import load_topology
from fabwatch.util.errors import ParseError

TEXT = (Path(__file__).parents[1] / "fixtures" / "ibnetdiscover.txt").read_text()
FACTORY = "MT4123 ConnectX6   Mellanox Technologies"


class Config(Settings):
    host_pattern: HostPattern | None = None


def named(description, pattern=None, **tables):
    """The port of the adapter with that description, and whether it is nameless."""
    config = validate(Config, {"host_pattern": pattern}, Path())
    found = parse_ibnetdiscover(TEXT.replace(FACTORY, description))
    topology, ports = Namer(pattern=config.host_pattern, **tables).name(found)
    (node,) = (node for node in topology.nodes if node.name == ports[0x30, 1].node)
    return str(ports[0x30, 1]), node.nameless


@pytest.mark.parametrize("description", [FACTORY, "localhost HCA-1", "", "gpu01 mlx5_0"])
def test_an_adapter_that_nothing_ties_to_a_host_is_nameless(description):
    assert named(description)[1]
    assert named(description, hosts={0x30: HostEntry("gpu02", "mlx5_4")}) == ("gpu02:mlx5_4", False)
    assert not named(description, name_map={0x30: "gpu02"})[1]


@pytest.mark.parametrize(
    ("description", "pattern", "port"),
    [
        ("HCA-2 on gpu07.example.org", r"(?P<device>\S+) on (?P<host>\S+)", "gpu07:HCA-2"),
        ("rack3-gpu07-ib mlx5_2", r"(?P<host>gpu\d+)", "gpu07:mlx5_2"),
        ("ConnectX-7 gpu07", r"(?P<host>gpu\d+)(?P<device>/\d)?", "gpu07:0000000000000030"),
        ("login1 mlx5_0", r"(?P<host>gpu\d+)", "login1:mlx5_0"),
        ("login1 mlx5_0", r"(?P<host>gpu\d+)?", "login1:mlx5_0"),
    ],
)
def test_a_pattern_finds_the_host(description, pattern, port):
    assert named(description, pattern) == (port, False)


@pytest.mark.parametrize("pattern", [r"(?P<host>\S+) (?P<device>\S+)", r"(?P<host>\w+)$"])
def test_a_loose_pattern_makes_no_host_of_a_factory_name(pattern):
    assert named(FACTORY, pattern) == named(FACTORY)


def test_the_tables_beat_the_pattern():
    arguments = "mlx5_2@gpu07", r"(?P<device>\w+)@(?P<host>\w+)"
    assert named(*arguments, name_map={0x30: "mapped"})[0] == "mapped:mlx5_2"
    assert named(*arguments, hosts={0x31: HostEntry("listed")})[0] == "listed:mlx5_2"


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("(?P<host>gpu", "not a regular expression: missing )"),
        (r"gpu\d+", "it needs a group named host"),
        (r"(?P<host>\w+) (?P<dev>\w+)", "unknown group 'dev'"),
        (7, "input should be a valid pattern"),
    ],
)
def test_a_bad_pattern_is_explained(pattern, message):
    with pytest.raises(ParseError, match=re.escape(f"host_pattern: {message}")):
        named(FACTORY, pattern)


def test_a_real_fabric_keeps_its_72_nameless_adapters(samples):
    topology = load_topology(samples / "infiniband/ibnetdiscover/ndr-dgx.txt")
    hosts = {node.name: node for node in topology.nodes if node.role == "host"}
    adapters = {end.guid: end.node for x in topology.links for end in x[:2] if end.node in hosts}
    assert len(adapters) == 542
    assert sum(hosts[name].nameless for name in adapters.values()) == 72
    assert sum(node.nameless for node in topology.nodes) == 72
