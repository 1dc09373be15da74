"""The ethtool collector and the real engine, with a stand-in for ethtool."""

import asyncio
import math

import pytest

from fabwatch.collectors.ethernet.ethtool import EthtoolSettings
from fabwatch.collectors.sysfs import SysfsSettings
from fabwatch.model.topology import Port
from tests.support.ethtool import FEC, LINK, NO_CABLE, STATISTICS, module
from tests.support.processes import is_running
from tests.support.stand_ins import StandIn, Watch, eventually, record_reads

RDMA_PORT = "device/infiniband/mlx5_{}/ports/1"


class Host(StandIn):
    def __init__(self, folder):
        super().__init__(folder, "ethtool")
        self.net = folder / "net"
        self.add(0)

    def add(self, n):
        self.write({"type": 1, "flags": "0x1003", "carrier": 1, "speed": 200000}, n)
        self.write({f"{RDMA_PORT.format(n)}/hw_counters/np_cnp_sent": 6}, n)
        self.answer(f"-S eth{n}", STATISTICS.format(1000, 0))

    def write(self, files, n=0):
        for name, text in files.items():
            (path := self.net / f"eth{n}" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{text}\n")

    def watch(self, *others, **keys):
        settings = EthtoolSettings(root=self.net, host="gpu01", lldp=False, **keys)
        return Watch(settings, *others)


@pytest.fixture
def host(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    return Host(tmp_path)


async def sweeps(watch, times):
    """Between sweeps, let the background read of the modules finish."""
    before = asyncio.all_tasks()
    for _ in range(times):
        await watch.sweep()
        await asyncio.gather(*asyncio.all_tasks() - before)
    return watch


async def test_statistics_fec_settings_and_congestion_make_one_port(host):
    host.answer("-I --show-fec eth0", FEC)
    host.answer("eth0", LINK, then="echo 'netlink error: Connection timed out' >&2; exit 75")
    host.answer("-S eth0", STATISTICS.format(1000, 0), then="echo 'timed out' >&2; exit 1")
    (port,) = (await host.watch(modules=False).sweep()).ports.values()
    expected = {"port": "mlx5_0", "rx_bytes": 1000, "cnp_sent": 6, "lanes": 4, "fec_bin1": 110}
    expected |= {"uncorrected_codewords": 4, "corrected_bits": 140, "corrected_bits_lane1": 40}
    assert port.items() >= expected.items()
    assert "-m eth0" not in host.calls


async def test_the_kernels_fec_counts_do_not_replace_the_drivers_when_those_fail(host):
    host.answer("-I --show-fec eth0", "Statistics:\n  corrected_bits: 9\n")
    watch = host.watch(modules=False)
    assert (await watch.sweep()).ports["mlx5_0"]["corrected_bits"] == 9
    host.answer("-S eth0", "rx_corrected_bits: 12\n")
    assert (await watch.sweep()).ports["mlx5_0"]["corrected_bits"] == 12
    host.answer("-S eth0", "", then="exit 1")
    assert "corrected_bits" not in (await watch.sweep()).ports["mlx5_0"]


async def test_slower_than_both_ends_advertise_is_degraded(host):
    host.answer("eth0", LINK)
    assert (await host.watch(modules=False).sweep(2)).warnings == []
    host.write({"speed": 100000})
    assert (await host.watch(modules=False).sweep(2)).warnings == [("degraded", ["mlx5_0"])]


async def test_a_port_with_no_cable_is_down_with_its_reason_and_raises_nothing(host):
    host.write({"carrier": 0, "speed": -1})
    host.answer("eth0", NO_CABLE)
    host.answer("-m eth0", "", then="echo 'netlink error: Input/output error' >&2; exit 1")
    watch = await sweeps(host.watch(), 8)
    port = watch.ports["mlx5_0"]
    assert port["up"] == 0
    assert port["down_reason"] == "No cable"
    assert port.get("speed_gbps") is None
    assert watch.snapshot.incidents == ()
    assert watch.collectors[0].note is None


@pytest.mark.parametrize(
    ("before", "after", "summary"),
    [
        pytest.param(module(1, 2, None), module(1, 2, None), None, id="unused lanes"),
        pytest.param(module(1, -math.inf), module(1, -math.inf), None, id="an unused breakout leg"),
        pytest.param(module(1, 2), module(-3, -3, serial="SN2"), None, id="a new module"),
        pytest.param(module(1, 2, None), module(1, None, None), "lane 2", id="a lane dies"),
        pytest.param(module(1, -10), module(1, -10), "outside its module's", id="too little light"),
        pytest.param(module(1), module(1, celsius=67), "limit of 65", id="too hot"),
    ],
)
async def test_optics(host, before, after, summary):
    host.answer("-m eth0", before)
    watch = await sweeps(host.watch(), 5)
    host.answer("-m eth0", after)
    await sweeps(watch, 9)
    assert watch.warnings == ([("optics", ["mlx5_0"])] if summary else [])
    assert not summary or summary in watch.snapshot.incidents[0].lead.summary


async def test_a_module_is_read_less_often_and_each_reading_is_reported_once(host):
    host.answer("-m eth0", module(1, 2))
    host.answer("-i eth0", "driver: mlx5_core\nfirmware-version: 28.39.1002 (MT_0000000838)\n")
    watch = await sweeps(host.watch(modules_every="10m"), 2)
    assert watch.ports["mlx5_0"]["rx_power_dbm"] == 1
    port = (await sweeps(watch, 2)).ports["mlx5_0"]
    assert "rx_power_dbm" not in port
    assert port["module"] == {"vendor": "Acme", "part": "DR4", "serial": "SN1", "medium": "optical"}
    assert port["firmware"] == "28.39.1002"
    assert host.calls.count("-m eth0") == host.calls.count("-i eth0") == 1


async def test_a_single_sweep_waits_for_the_modules(host):
    host.answer("-m eth0", module(1, 2))
    watch = host.watch()
    watch.collectors[0].expect_one_sweep()
    assert (await watch.sweep()).ports["mlx5_0"]["rx_power_dbm"] == 1


async def test_a_stuck_module_delays_no_sweep_and_ends_with_the_collector(host):
    host.hang("-m eth0")
    watch = await host.watch().sweep()
    await eventually(lambda: host.children)
    assert (await watch.sweep(2)).ports["mlx5_0"]["rx_bytes"] == 1000
    (child,) = host.children
    assert is_running(child)
    await watch.collectors[0].close()
    await eventually(lambda: not is_running(child))


async def test_a_lack_of_permission_for_modules_is_explained(host):
    host.answer("-m eth0", "", then="echo 'netlink error: Operation not permitted' >&2; exit 1")
    assert "CAP_NET_ADMIN" in (await sweeps(host.watch(), 2)).collectors[0].note


async def test_a_stuck_interface_ends_with_its_children_and_leaves_the_rest(host, monkeypatch):
    host.add(1)
    host.time_out("-S eth0", monkeypatch)
    ports = (await host.watch(modules=False).sweep()).ports
    assert [(x["up"], x.get("rx_bytes")) for x in ports.values()] == [(1, None), (1, 1000)]
    (child,) = host.children
    await eventually(lambda: not is_running(child))


@pytest.mark.parametrize("name", ["eth1", "mlx5_1"])
async def test_an_excluded_device_is_never_opened_or_asked(host, monkeypatch, name):
    host.add(1)
    paths = record_reads(monkeypatch)
    assert list((await sweeps(host.watch(exclude=(name,)), 1)).ports) == ["mlx5_0"]
    assert {call.split()[-1] for call in host.calls} == {"eth0"}
    assert any("/eth0/" in path for path in paths)
    assert not any("/eth1/" in path for path in paths)


async def test_a_host_seen_by_ethtool_and_sysfs_gives_one_link_and_one_count(host):
    folder = RDMA_PORT.format(0)
    host.write({f"{folder}/state": "4: ACTIVE", f"{folder}/link_layer": "Ethernet"})
    host.write({"device/infiniband/mlx5_0/node_guid": "0002:c903:0000:0001"})
    rdma = SysfsSettings(root=host.net / "eth0/device/infiniband", host="gpu01")
    watch = host.watch(rdma, modules=False)
    for sweep in range(3):
        host.answer("-S eth0", STATISTICS.format(1000 * sweep, sweep // 2))
        host.write({f"{folder}/counters/port_rcv_data": 200 * sweep})
        host.write({f"{folder}/counters/link_downed": sweep // 2})
        host.write({f"{folder}/hw_counters/np_ecn_marked_roce_packets": 5 * sweep})
        await watch.sweep()
    totals = {name: watch.snapshot.totals[name].tolist() for name in watch.snapshot.totals}
    assert len(watch.snapshot.wiring.links) == 1
    assert totals.items() >= {"rx_bytes": [2000], "link_downs": [1], "ecn_marks": [10]}.items()


def share_a_device(host, interfaces, rdma_ports):
    """eth1 and on become further interfaces of eth0's device."""
    for n in range(interfaces):
        host.write({"type": 1, "flags": "0x1003", "carrier": 1, "dev_port": 0}, n)
        host.write({f"device/net/eth{n}/type": 1})
        host.answer(f"-S eth{n}", STATISTICS.format(29, 0))
        if n:
            (host.net / f"eth{n}/device").symlink_to(host.net / "eth0/device")
    for number in range(1, rdma_ports + 1):
        host.write({f"device/infiniband/mlx5_0/ports/{number}/state": "4: ACTIVE"})


async def bouncing(host, **keys):
    watch = host.watch(modules=False, **keys)
    for downs in range(4):
        host.answer("-S eth0", STATISTICS.format(10**12, downs))
        await watch.sweep()
    return watch


@pytest.mark.parametrize("name", ["pf0vf0", "c1pf0sf88"])
@pytest.mark.parametrize("asked", [(), ("eth*",)], ids=str)
async def test_a_representor_hides_no_flap_of_the_physical_port(host, name, asked):
    share_a_device(host, interfaces=2, rdma_ports=3)
    host.write({"phys_port_name": "p0"})
    host.write({"phys_port_name": name}, 1)
    watch = await bouncing(host, interfaces=asked)
    assert watch.warnings == [("flap", ["mlx5_0"])]
    assert list(watch.ports) == ["mlx5_0", "eth1"][: 1 + len(asked)]
    assert watch.ports["mlx5_0"]["rx_bytes"] == 10**12


async def test_each_plane_of_an_adapter_goes_by_the_rdma_port_that_names_it(host):
    share_a_device(host, interfaces=4, rdma_ports=12)
    for n in range(4):
        host.write({f"device/infiniband/mlx5_0/ports/{3 * n + 3}/gid_attrs/ndevs/0": f"eth{n}"})
    watch = await bouncing(host)
    assert watch.warnings == [("flap", ["mlx5_0/3"])]
    (host.net / "eth0/device/infiniband/mlx5_0/ports/3/gid_attrs/ndevs/0").unlink()
    assert list((await watch.sweep()).ports) == [f"mlx5_0/{n}" for n in (3, 6, 9, 12)]


async def test_interfaces_that_claim_one_rdma_port_go_by_their_own_names(host):
    share_a_device(host, interfaces=2, rdma_ports=2)
    watch = await bouncing(host)
    assert list(watch.ports) == ["eth0", "eth1"]
    assert watch.warnings == [("flap", ["eth0"])]


@pytest.mark.parametrize("keys", [{"exclude": ("eth1",)}, {"interfaces": ("eth0",)}], ids=str)
async def test_an_interface_that_is_left_out_excludes_its_rdma_device(host, keys):
    host.add(1)
    (collector,) = (await host.watch(modules=False, **keys).sweep()).collectors
    covered = [collector.exclusion.covers(Port("gpu01", f"mlx5_{n}")) for n in range(2)]
    assert covered == [False, True]
