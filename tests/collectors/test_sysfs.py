import pytest

from fabwatch.collectors.detect import detect
from fabwatch.collectors.ethtool import find_interfaces
from fabwatch.collectors.sysfs import read_ports
from fabwatch.model.errors import SetupError, SourceError

ACTIVE = {"state": "4: ACTIVE", "phys_state": "5: LinkUp", "rate": "400 Gb/sec (4X NDR)"}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")


def values(root, **options):
    return {
        row.port.port: {name: raw * how.scale for name, (raw, how) in row.counters.items()}
        | row.gauges
        for row in read_ports(root, "gpu01", **options)
    }


def test_units_state_and_identity(tmp_path):
    write(tmp_path / "mlx5_0", {"node_guid": "0002:c903:0000:0050"})
    write(tmp_path / "mlx5_0/ports/1", ACTIVE | {"counters/port_xmit_data": 10})
    write(tmp_path / "mlx5_0/ports/2", ACTIVE | {"state": "1: DOWN", "phys_state": "3: Disabled"})
    assert values(tmp_path) == {
        "mlx5_0": {"tx_bytes": 40, "up": 1, "enabled": 1, "speed_gbps": 400, "lanes": 4},
        "mlx5_0/2": {"up": 0, "enabled": 0},
    }
    assert read_ports(tmp_path, "gpu01")[1].port.identity == "0x0002c90300000050:2"


def test_a_roce_port_without_a_link_is_down_and_not_shut_down(tmp_path):
    files = {"state": "1: DOWN", "phys_state": "3: Disabled", "link_layer": "Ethernet"}
    write(tmp_path / "mlx5_1/ports/1", files | {"hw_counters/np_ecn_marked_roce_packets": 6})
    assert values(tmp_path) == {"mlx5_1": {"ecn_marks": 6, "up": 0}}


def test_what_cannot_be_read_is_missing_and_hides_nothing_else(tmp_path):
    counters = {"link_downed": 3, "symbol_error": "N/A (no PMA)", "port_rcv_errors/unreadable": ""}
    write(tmp_path / "mlx5_0/ports/1/counters", counters)
    write(tmp_path / "no_ports", {"fw_ver": 1})
    write(tmp_path / "skipped/ports/1", ACTIVE)
    assert values(tmp_path, exclude=("skip*",)) == {"mlx5_0": {"link_downs": 3}}


def test_no_devices_is_an_error_and_not_a_healthy_host(tmp_path):
    with pytest.raises(SourceError, match="RDMA driver"):
        read_ports(tmp_path / "absent", "gpu01")
    with pytest.raises(SourceError, match="no port"):
        read_ports(tmp_path, "gpu01")


def test_real_trees(samples):
    h100 = values(samples / "infiniband/sysfs/h100-node")
    assert (len(h100), h100["mlx5_1"]["link_downs"], h100["mlx5_0"]["rx_errors"]) == (9, 255, 14)
    old = values(samples / "infiniband/sysfs/mlx4-i40iw")
    assert (old["mlx4_0"]["tx_bytes"], old["mlx4_0"]["rx_packets"]) == (4 * 3733440, 6825908347)
    assert old["i40iw0"].keys() == {"up", "enabled", "speed_gbps", "lanes"}


def test_physical_interfaces_are_watched_and_pods_are_not(tmp_path):
    write(tmp_path, {"lo/type": 772, "veth1/type": 1})
    assert [each.name for each in find_interfaces(tmp_path)] == ["veth1"]
    write(tmp_path, {"eth0/type": 1, "eth0/device/vendor": 1, "ib0/type": 32, "ib0/device/x": 1})
    assert [each.name for each in find_interfaces(tmp_path)] == ["eth0"]


@pytest.fixture
def tools(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path / "tools"))

    def install(name):
        write(tmp_path / "tools", {name: "#!/bin/sh"})
        (tmp_path / "tools" / name).chmod(0o755)

    return install


def test_with_no_config_the_first_active_infiniband_port_is_chosen(tmp_path, tools):
    rdma, net = tmp_path / "rdma", tmp_path / "net"
    with pytest.raises(SetupError, match="fabwatch demo"):
        detect(rdma, net)
    write(rdma / "mlx5_0/ports/1", ACTIVE | {"link_layer": "Ethernet"})
    write(rdma / "mlx5_1/ports/1", {"state": "1: DOWN", "link_layer": "InfiniBand"})
    write(rdma / "mlx5_2/ports/1", ACTIVE | {"link_layer": "InfiniBand"})
    (collector,), said = detect(rdma, net)
    assert collector.type == "sysfs"
    assert "install the infiniband-diags package" in said[-1]
    tools("ibnetdiscover")
    (collector,), _ = detect(rdma, net)
    assert (collector.type, collector.device, collector.port) == ("infiniband", "mlx5_2", 1)
