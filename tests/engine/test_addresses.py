"""From the names and addresses in a log line to a node and a port."""

from dataclasses import replace

import numpy as np
import pytest

from fabwatch.collectors.agents.fleet import Fleet, Message
from fabwatch.collectors.ethernet.ethtool import EthtoolSettings
from fabwatch.collectors.nvlink.collector import NvlinkSettings
from fabwatch.engine.engine import Engine
from fabwatch.engine.ingest.addresses import book_from_files
from fabwatch.formats.agent_report import Head, encode, pack
from fabwatch.formats.infiniband.ib_names import Namer
from fabwatch.formats.infiniband.saved import as_plan, parse_scan
from fabwatch.formats.infiniband.ufm import parse_text
from fabwatch.formats.infiniband.ufm_fabric import UfmFabric
from fabwatch.formats.tables.small_tables import hosts_format
from fabwatch.formats.tables.table import parse_table
from fabwatch.model.address_table import Address, AddressType
from fabwatch.model.batch import Batch, Row, SourceInfo
from fabwatch.model.log_line import Endpoint
from fabwatch.model.snapshot import Inputs
from fabwatch.model.state_codec import StateCodec
from fabwatch.model.topology import Link, Topology
from fabwatch.util.errors import ParseError
from fabwatch.util.units import DAY
from tests.support import xdr
from tests.support.discovery import WHOLE
from tests.support.host_sysfs import INFINIBAND, ROCE, HostSysfs
from tests.support.nvidia import Gpu, NvidiaSmi
from tests.support.rig import START, port, rules
from tests.support.stand_ins import StandIn, Watch


def scan(text=WHOLE):
    return as_plan(parse_scan(text)[1], Namer())


def subnet(switch, guid, **lids):
    """A switch with LID 1, and a host on each port. A host's GUID follows from its name."""
    lines = [f'Switch 41 "S-{guid:x}" # "MF0;{switch}:MQM8700/U1" port 0 lid 1 lmc 0']
    for host, lid in lids.items():
        own = guid * 256 + int(host[1:]) * 16
        far = f'"H-{own:x}"[1]({own + 1:x}) # "{host} mlx5_{guid}" lid {lid} 4xHDR'
        lines.append(f"[{host[1:]}] {far}")
    return scan("\n".join(lines))


def hosts_table(text):
    format = hosts_format(text.encode())
    table = parse_table(text.encode(), format.required)
    return format.parse(table), table.left_out(format.columns)


def where(book, *names, near=None, **addresses):
    start = near and book.locate(Endpoint(*near.split(":")))
    if not (found := book.locate(Endpoint(*names, **addresses), start)):
        return None
    wiring = book.wiring
    return wiring.nodes[found.node].name if found.port is None else str(wiring.ports[found.port])


def scanned(source, topology):
    return Batch(SourceInfo(source), (), START, topology=topology)


def claimed(name, lid):
    row = Row(port(name), gauges={"up": 1}, addresses=[Address(AddressType.LID, lid)])
    return Batch.from_rows(SourceInfo("sysfs"), START, [row])


class Site:
    def __init__(self, **inputs):
        self.engine = Engine(rules(), 60, reuse_indices=True)
        self.now, self.inputs = START, Inputs(**inputs)

    def step(self, *batches, after=60):
        self.now += after
        batches = [replace(each, time=self.now) for each in batches]
        return self.engine.step(self.now, batches, self.inputs)[0].addresses

    def restart(self, keep=lambda name: True):
        self.engine.sync_state(StateCodec(arrays := {}, loading=False))
        self.engine = Engine(rules(), 60)
        self.engine.sync_state(StateCodec({x: arrays[x] for x in arrays if keep(x)}, loading=True))


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"lid": 2}, "gpu01:mlx5_0"),
        ({"lid": 3}, "gpu01:mlx5_0/2"),
        ({"lid": 1}, "leaf01"),
        ({"lid": 1, "port": "2"}, "leaf01:2"),
        ({"lid": 1, "port": "30"}, "leaf01"),
        ({"lid": 77}, None),
        ({"lid": 65535}, None),
        ({"guid": 0x22}, "gpu01:mlx5_0/2"),
        ({"guid": 0x20}, "gpu01"),
        ({"guid": 0x20, "port": "2"}, "gpu01:mlx5_0/2"),
        ({"guid": 0x10, "port": "1"}, "leaf01:1"),
        ({"guid": 0x21, "lid": 3}, "gpu01:mlx5_0"),
        ({"guid": 0x99, "lid": 3}, None),
        ({"guid": 2**70}, None),
        ({"gid": "fe80::21"}, "gpu01:mlx5_0"),
        ({"gid": "FE80:0000:0000:0000:0000:0000:0000:0022"}, "gpu01:mlx5_0/2"),
        ({"gid": "::ffff:0.0.0.33"}, None),
        ({"gid": "no address"}, None),
        ({"ip": "fe80::200:0:0:21%ib0"}, "gpu01"),
        ({"node": "GPU01.example.org"}, "gpu01"),
        ({"node": "gpu01", "port": "mlx5_0:1"}, "gpu01:mlx5_0"),
        ({"node": "gpu01", "port": "mlx5_0:2", "lid": 2}, "gpu01:mlx5_0/2"),
        ({"node": "gpu01", "port": "mlx5_7"}, "gpu01"),
        ({"node": "gpu01 mlx5_0"}, "gpu01:mlx5_0"),
        ({"node": "gpu01 mlx5_0", "port": "2"}, "gpu01:mlx5_0/2"),
        ({"node": "MF0;leaf01:MQM8700/U1", "port": "4"}, "leaf01:4"),
        ({"node": "MT4123 ConnectX6   Mellanox Technologies"}, None),
        ({"node": "gpu02", "port": "mlx5_0"}, None),
        ({"port": "mlx5_0"}, None),
        ({"path": (1,), "near": "gpu01:mlx5_0"}, "leaf01"),
        ({"path": (1, 4), "near": "gpu01:mlx5_0"}, 'row "B" #2 lid 9 4xSDR'),
        ({"path": (1, 9), "near": "gpu01:mlx5_0"}, None),
        ({"path": (1, 2, 1), "near": "gpu01:mlx5_0"}, None),
        ({"path": (2,), "near": "leaf01"}, "gpu01"),
        ({"path": (1,), "near": "gpu01"}, None),
        ({"path": (1,)}, None),
    ],
    ids=str,
)
def test_a_saved_scan_names_what_it_can(given, expected):
    assert where(book_from_files(scan()), **given) == expected


def test_a_port_number_tells_apart_ports_that_show_only_their_node_guid():
    book = book_from_files(scan(WHOLE.replace("(21)", "").replace("(22)", "")))
    assert (where(book, guid=0x20), where(book, guid=0x20, port="2")) == ("gpu01", "gpu01:mlx5_0/2")


def test_lids_and_guids_are_columns_and_lmc_gives_a_range():
    book = book_from_files(scan(WHOLE.replace("lid 3 lmc 0", "lid 8 lmc 2")))
    rows = zip(book.lids, book.port_guids, strict=True)
    columns = dict(zip(map(str, book.wiring.ports), rows, strict=True))
    assert (columns["gpu01:mlx5_0/2"], columns["leaf01:4"]) == ((8, 0x22), (1, 0x10))
    assert [where(book, lid=x) for x in (7, 8, 11, 12)] == [None, *["gpu01:mlx5_0/2"] * 2, None]


@pytest.mark.parametrize("tool", [xdr.ibnetdiscover, xdr.iblinkinfo])
def test_each_plane_of_an_xdr_port_leads_to_the_port(tool):
    book = book_from_files(scan(tool()))
    for plane in xdr.PLANES:
        chip = xdr.end("leaf01", 2, plane)
        assert where(book, lid=chip.lid, port="2") == "leaf01:2"
        assert where(book, guid=chip.guid, port="sw1p2") == "leaf01:2"
        assert where(book, chip.description) == "leaf01"
    assert where(book, lid=xdr.end("gpu02", 0, 1).lid) == "gpu02:mlx5_0"


@pytest.mark.parametrize(
    ("written", "name"),
    [
        ("Et28", "Ethernet28"),
        ("Eth1/33", "Ethernet1/33"),
        ("Hu0/0/0/8", "HundredGigE0/0/0/8"),
        ("HundredGigE0/0/0/9", "Hu0/0/0/9"),
        ("FH0/0/0/1", "FourHundredGigE0/0/0/1"),
        ("0/0/0/8", "HundredGigE0/0/0/8"),
        ("28", None),
        ("Te0/0/0/8", None),
        ("Et2", None),
    ],
)
def test_a_switch_may_abbreviate_an_interface(written, name):
    names = ["Ethernet28", "Ethernet1/33", "HundredGigE0/0/0/8", "Hu0/0/0/9"]
    names += ["FourHundredGigE0/0/0/1"]
    plan = Topology((), tuple(Link(port(f"sw1:{x}"), port(f"sw2:{x}")) for x in names))
    assert where(book_from_files(plan), "SW1.dc", written) == (f"sw1:{name}" if name else "sw1")


def test_a_lid_that_two_subnets_have_needs_the_place_of_the_line():
    book = Site().step(
        scanned("a", subnet("left", 1, h1=5, h2=6, h3=9)),
        scanned("b", subnet("right", 2, h1=6, h2=5)),
    )
    assert where(book, lid=5) is where(book, lid=5, near="h1") is None
    assert where(book, lid=5, near="h2:mlx5_1") == "h1:mlx5_1"
    assert where(book, lid=5, near="right") == "h2:mlx5_2"
    assert (where(book, lid=9), where(book, lid=9, near="right")) == ("h3:mlx5_1", None)


def test_a_reassigned_lid_is_followed_over_the_plan_and_a_silent_host():
    site = Site(plan=subnet("leaf", 1, h1=5, h2=6, h3=7))
    assert where(site.step(claimed("h1:mlx5_1", 5)), lid=6) == "h2:mlx5_1"
    book = site.step(scanned("ib", subnet("leaf", 1, h1=8, h2=5)))
    assert [where(book, lid=x) for x in (5, 6, 7)] == ["h2:mlx5_1", None, "h3:mlx5_1"]


def test_a_port_that_left_keeps_its_lid_until_another_takes_it():
    site = Site()
    site.step(claimed("h1:mlx5_0", 5))
    assert where(site.step(claimed("h2:mlx5_0", 6)), lid=5) == "h1:mlx5_0"
    assert where(site.step(claimed("h2:mlx5_0", 5)), lid=5) == "h2:mlx5_0"


def test_the_book_stays_the_same_object_while_nothing_changes():
    site, fabric = Site(plan=scan()), scanned("ib", scan())
    books = [site.step(fabric, claimed("h1:mlx5_0", 50)) for _ in range(3)]
    assert books[1] is books[2]


def test_addresses_outlive_a_restart_and_an_older_checkpoint_opens():
    site = Site()
    site.step(scanned("mqtt/ib/1", scan()))
    site.restart()
    assert where(site.step(), lid=2) == "gpu01:mlx5_0"
    site.restart(keep=lambda name: not name.startswith("addresses/"))
    assert (where(book := site.step(), lid=2), where(book, guid=0x10)) == (None, "leaf01")


def test_a_port_that_gets_a_released_index_gets_none_of_its_addresses():
    site = Site()
    site.step(claimed("h1:mlx5_0", 5))
    for _ in range(12):
        site.step(claimed("h2:mlx5_0", 6), after=DAY)
    book = site.step(Batch.from_rows(SourceInfo("other"), 0, [Row(port("h3:mlx5_0"))]))
    assert (len(book.wiring), where(book, lid=5), where(book, lid=6)) == (2, None, "h2:mlx5_0")


def test_ufm_gives_lids_and_port_guids():
    fabric, site = UfmFabric(Namer()), Site()

    def sweep(first, second):
        text = (
            "timestamp,node_guid,port_guid,port_num,lid,node_description,LinkDowned\n"
            f"{START},0x10,0x10,33,1,MF0;leaf01:MQM9700/U1,0\n"
            f"{START},0x20,0x21,1,{first},gpu01 mlx5_0,0\n"
            f"{START},0x30,0x30,1,{second},gpu02 mlx5_0,0\n"
        )
        return site.step(fabric.batch(SourceInfo("ufm"), parse_text(text.encode())))

    book = sweep(2, 3)
    assert where(book, lid=1, port="33") == "leaf01:33"
    assert where(book, lid=2) == where(book, gid="fe80::21") == "gpu01:mlx5_0"
    assert where(sweep(3, 2), lid=2) == "gpu02:mlx5_0"


def test_the_hosts_table_names_addresses():
    hosts, warnings = hosts_table(
        "GUID,Host,Device,IP address,GID\n0x21,gpu01,mlx5_0,10.0.0.1,\n"
        "0x22,gpu01,mlx5_0/2,10.0.0.1,2001:db8::1\n"
        ",gpu09,mlx5_3,10.0.0.9/24; 10.1.0.9,\n0x0002c90300000051,gpu08,mlx5_1,,\n"
    )
    book = book_from_files(scan(), hosts)
    assert warnings == []
    assert where(book, ip="10.0.0.1") == where(book, gid="::ffff:a00:1") == "gpu01"
    assert where(book, "10.0.0.1", "mlx5_0") == "gpu01:mlx5_0"
    assert where(book, gid="2001:0DB8:0::0001") == "gpu01:mlx5_0/2"
    assert book.named(Endpoint(ip="10.1.0.9"))[:2] == ("gpu09", None)
    assert book.named(Endpoint(gid="::ffff:10.0.0.9"))[:2] == ("gpu09", "mlx5_3")
    assert book.named(Endpoint(gid="fe80::2:c903:0:51"))[:2] == ("gpu08", "mlx5_1")
    assert book.named(Endpoint(ip="fe80::202:c903:0:51%ib0"))[:2] == ("gpu08", None)
    assert book.named(Endpoint(ip="10.0.0.2")) == Endpoint(ip="10.0.0.2")


def test_a_bad_or_shared_address_is_skipped_with_a_warning():
    hosts, warnings = hosts_table("host,ip\na,10.0.0.1\nb,10.0.0.1\nc,dhcp\nd,10.0.0.4\n")
    assert [entry.host for entry in hosts.addresses.values()] == ["d"]
    assert warnings == [
        "skipped what is no IP address or GID: 'dhcp' on line 4",
        "skipped what two hosts have: '10.0.0.1' (a and b)",
    ]
    with pytest.raises(ParseError, match="line 3: guid: expected a value"):
        hosts_table("guid,host,ip\n0x21,gpu01,\n,gpu02,\n")


def through_an_agent(batches):
    head = Head(run=1, sequence=1, sent=START, wall=START, interval=10)
    parts = [pack(x.source.name, x, np.zeros(len(x.ports), np.uint64)) for x in batches]
    return Fleet("mqtt").gather([Message("fabwatch/agents/default/a", encode(head, parts), START)])


@pytest.mark.parametrize("carry", [list, through_an_agent])
async def test_a_host_gives_its_adapters_addresses(tmp_path, monkeypatch, carry):
    monkeypatch.setenv("PATH", str(tmp_path))
    StandIn(tmp_path, "ethtool")
    host, zero = HostSysfs(tmp_path), ":".join(["0000"] * 8)
    own = {"lid": "0x14", "lid_mask_count": 1, "gids/0": "fe80:0000:0000:0000:0002:c903:0000:0051"}
    host.device("mlx5_0", "41:00.0", INFINIBAND | own)
    host.interface("ibp65s0", "41:00.0", type=32)
    mapped = "0000:0000:0000:0000:0000:ffff:0a01:0002"
    host.device("mlx5_1", "41:00.1", ROCE | {"gids/2": zero, "gids/3": mapped})
    host.interface("ens1f1", "41:00.1")
    host.interface("eno1", "05:00.0")
    ethtool = EthtoolSettings(root=host.net, host="gpu01", lldp=False, modules=False)
    book = Site().step(*carry((await host.watch(ethtool).sweep()).batches))
    for given in ({"lid": 21}, {"gid": "fe80::2:c903:0:51"}, {"node": "gpu01", "port": "ibp65s0"}):
        assert where(book, **given) == "gpu01:mlx5_0"
    assert where(book, gid="::ffff:10.1.0.2") == where(book, "gpu01", "ens1f1") == "gpu01:mlx5_1"
    assert (where(book, ip="10.1.0.2"), where(book, gid=zero)) == ("gpu01", None)
    assert where(book, "gpu01", pci="0000:41:00.1") == "gpu01:mlx5_1"
    assert where(book, "gpu01", pci="0000:05:00.0") == "gpu01:eno1"
    assert where(book, "gpu01", pci="0000:41:00") == "gpu01"
    assert where(book, "gpu02", pci="0000:41:00.1") is where(book, pci="0000:41:00.1") is None


async def test_a_gpu_keeps_its_name_after_it_falls_off_the_bus(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    smi, devices = NvidiaSmi(tmp_path), tmp_path / "bus/pci/devices"
    (slot := tmp_path / "0000:0f:01.0/0000:11:00.0").mkdir(parents=True)
    devices.mkdir(parents=True)
    (devices / slot.name).symlink_to(slot)
    watch = Watch(NvlinkSettings(root=tmp_path / "class/infiniband", host="gpu01"))
    for gpus in ([Gpu(), Gpu()], [Gpu(), None]):
        smi.show(gpus)
        book = (await watch.sweep()).snapshot.addresses
        assert where(book, "gpu01", "link3", "0000:11:00") == "gpu01:gpu1/link3"
        assert where(book, "gpu01", "link9", "0000:11:00.0") == "gpu01"
        assert where(book, "gpu01", pci="0000:0f:01.0") == "gpu01:gpu1/pcie"
        ports = {book.wiring.ports[x].port for x in book.device_ports(0, "0000:11:00.0")}
        assert ports == {"gpu1/pcie", *(f"gpu1/link{x}" for x in range(4))}
