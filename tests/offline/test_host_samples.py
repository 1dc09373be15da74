"""Each real sample of Ethernet, optics and NVLink, held to the values in its SOURCES.md."""

import pytest

from fabwatch.formats.nvidia.query import parse_matrix, parse_query
from fabwatch.offline.inspection import inspect
from tests.support.stand_ins import ports_of

KIB = 1024
NO_READINGS = {"rx_power_dbm": None, "tx_power_dbm": None, "temperature_celsius": None}


def each_link(gpus, links, gigabytes):
    values = {"up": 1, "speed_gbps": 8 * gigabytes}
    return {f"gpu{gpu}/link{link}": values for gpu in range(gpus) for link in range(links)}


def each_gpu(generation, *replays):
    values = {"pcie_generation": generation, "lanes": 16, "speed_gbps": 16 << generation}
    values["expected_speed_gbps"] = values["speed_gbps"]
    return {f"gpu{gpu}/pcie": values | {"link_replays": x} for gpu, x in enumerate(replays)}


FEC_LANES = {
    "eth0": {
        **{f"corrected_codewords{x}": n for x, n in {"": 256, "_lane0": 255, "_lane1": 1}.items()},
        **{f"uncorrected_codewords{x}": n for x, n in {"": 145, "_lane1": 17}.items()},
    }
}

# File, how many ports it has, and values by port. "" is the port that is named after the file.
PORTS = [
    (
        "ethernet/ethtool-S-mlx5-connectx4.txt",
        1,
        {"": {"link_downs": 0, "rx_bytes": 2202570777997, "corrected_bits": 0}},
    ),
    (
        "ethernet/ethtool-S-mlx5-bad-lane.txt",
        1,
        {
            "": {
                "corrected_bits": 17750739,
                "corrected_bits_lane0": 28116,
                "corrected_bits_lane3": 17722623,
                "rx_errors": 386,
                "symbol_errors": 386,
            }
        },
    ),
    (
        "ethernet/ethtool-S-mlx5-pfc-lines.txt",
        1,
        {"": {"rx_pause_frames": 696, "tx_stall_seconds": 608e-6}},
    ),
    (
        "ethernet/ethtool-S-bnxt_en.txt",
        1,
        {
            "": {
                "link_downs": 0,
                "rx_bytes": 4621497487696704 // 8,
                "rx_bits": None,
                "rx_discards": 49337,
            }
        },
    ),
    (
        "ethernet/ethtool-S-ice.txt",
        1,
        {"": {"rx_bytes": 848255752, "tx_bytes": 74057390445, "rx_errors": 0, "link_downs": None}},
    ),
    ("ethernet/ethtool-S-ena.txt", 1, {"": {"values": {}}}),
    ("ethernet/ethtool-S-i40e.txt", 1, {"": {"rx_bytes": 30388004820195, "rx_errors": 0}}),
    (
        "ethernet/ethtool-link-mlx5-200g.txt",
        1,
        {"enp1s0np0": {"up": 1, "speed_gbps": 200, "lanes": None}},
    ),
    (
        "ethernet/ethtool-link-100m-partner.txt",
        1,
        {"eth0": {"up": 1, "speed_gbps": 0.1, "expected_speed_gbps": 0.1}},
    ),
    (
        "ethernet/ethtool-fec-ice.txt",
        1,
        {
            "ens21f0np0": {
                "values": {"corrected_codewords": 0, "uncorrected_codewords": 0, "ethernet": 1}
            }
        },
    ),
    ("ethernet/ethtool-fec-lanes.txt", 1, FEC_LANES),
    ("ethernet/ethtool-fec-lanes.json", 1, FEC_LANES),
    (
        "ethernet/roce-sysfs-counters-gb300.txt",
        3,
        {
            "mlx5_8": {"cnp_sent": 0, "ecn_marks": 0},
            "rdma_vf_rail0": {"rx_bytes": 4 * 62170132730, "cnp_sent": None},
        },
    ),
    (
        "ethernet/sonic-counters.txt",
        4,
        {"Ethernet0": {"up": 0}, "Ethernet4": {"rx_discards": 1000, "up": None}},
    ),
    (
        "ethernet/sonic-fec-stats.txt",
        4,
        {"Ethernet0": {"corrected_codewords": 130402, "uncorrected_codewords": 3}},
    ),
    ("ethernet/sonic-fec-histogram.txt", 1, {"": {"fec_bin0": 1000000, "fec_bin1": 900000}}),
    ("ethernet/sonic-flap.txt", 3, {"Ethernet0": {"link_transitions": 4097, "up": 1}}),
    (
        "optics/sfp-dom.txt",
        1,
        {"": {"tx_power_dbm": 5.58, "rx_power_dbm": -23.57, "temperature_celsius": 38}},
    ),
    ("optics/sfp-no-light.txt", 1, {"": {"rx_power_dbm": -40, "rx_power_min_dbm": -30}}),
    (
        "optics/sfp-no-dom.txt",
        1,
        {"": {"vendor": "Intel Corp", "medium": "optical", **NO_READINGS}},
    ),
    (
        "optics/qsfp-plus-dark-lanes.txt",
        1,
        {
            "": {
                "rx_power_dbm_lane1": -1.15,
                "rx_power_dbm": -1.15,
                "rx_power_dbm_lane2": None,
                "rx_power_min_dbm": -13.51,
                "tx_power_max_dbm": None,
                "temperature_celsius": 42.17,
            }
        },
    ),
    (
        "optics/cmis-qsfp-dd-400g.txt",
        1,
        {
            "": {
                "temperature_celsius": 70.49,
                "temperature_max_celsius": 70,
                "rx_power_dbm_lane1": 3.52,
                "rx_power_dbm": 2.6,
                "rx_power_dbm_lane5": None,
                "rx_power_min_dbm": -8.9,
                "bias_ma_lane4": 110.1,
                "serial": "XKT242211481",
            }
        },
    ),
    (
        "optics/cmis-qsfp-dd-dac.txt",
        1,
        {"": {"part": "MCP1660-W00AE30", "medium": "copper", "values": {}}},
    ),
    (
        "optics/qsfp28-dac-200g.txt",
        1,
        {"": {"part": "QDD-400G-2QPC01", "medium": "copper", "values": {}}},
    ),
    ("optics/hex-fallback.txt", 1, {"": {"module": None, "values": {}}}),
    ("nvlink/nvlink-s-a100.txt", 96, each_link(8, 12, 25)),
    ("nvlink/nvlink-s-h800.txt", 16, each_link(2, 8, 26.562)),
    ("nvlink/nvlink-s-36-links.txt", 144, each_link(4, 36, 41)),
    (
        "nvlink/nvlink-e-v100-errors.txt",
        12,
        {
            "gpu0/link3": {"link_replays": 211},
            "gpu2/link0": {"link_replays": 2, "rx_errors": 65535, "saturated": ["rx_errors"]},
        },
    ),
    (
        "nvlink/nvlink-gt-d-h800-idle.txt",
        8,
        {"gpu0/link0": {"tx_bytes": 5863784 * KIB, "rx_bytes": 5863677 * KIB}},
    ),
    ("nvlink/nvlink-gt-d-h800-training.txt", 8, {"gpu0/link0": {"tx_bytes": 1390774681 * KIB}}),
    ("nvlink/nvlink-gt-r-h800.txt", 8, {"gpu0/link7": {"rx_bytes": 1957241622 * KIB}}),
    (
        "nvlink/topo-m-a800.txt",
        4,
        {f"mlx5_{n}": {"gpu": f"gpu{x}"} for n, x in enumerate((1, 3, 7, 7))},
    ),
    ("nvlink/topo-m-gb300-roce.txt", 6, {"mlx5_8": {"gpu": None}, "rdma_vf_rail0": {"gpu": None}}),
    ("nvlink/smi-q-x-h100.xml", 8, each_gpu(5, 150, 144, 174, 158, 145, 172, 162, 106)),
    ("nvlink/smi-q-x-gb200.xml", 4, each_gpu(5, 0)),
    ("nvlink/smi-q-x-gb300.xml", 4, each_gpu(6, 0)),
]
LINKS = [
    ("ethernet/lldpctl-33-neighbours.json", 33, {"host:Ethernet100": "switch13:Ethernet26"}),
    ("ethernet/lldpctl-one-neighbour.json", 1, {"host:eth0": "switchad11:ge-0/0/15.0"}),
    (
        "ethernet/lldpctl-nameless-chassis.json",
        2,
        {"host:Ethernet0": "00:11:22:33:44:55:Ethernet1"},
    ),
    ("ethernet/lldpctl-empty.json", 0, {}),
]


@pytest.mark.parametrize(("name", "count", "expected"), PORTS, ids=[x[0] for x in PORTS])
def test_ports(samples, name, count, expected):
    ports = ports_of(inspect(samples / name, 0))
    assert len(ports) == count
    for port, values in expected.items():
        found = ports[port or (samples / name).stem]
        found |= found.get("module", {})
        assert {key: found.get(key) for key in values} == values


@pytest.mark.parametrize(("name", "count", "expected"), LINKS, ids=[x[0] for x in LINKS])
def test_neighbours(samples, name, count, expected):
    links = {str(link.a): str(link.b) for link in inspect(samples / name, 0).links}
    assert len(links) == count
    assert links.items() >= expected.items()


@pytest.mark.parametrize("name", [x[0] for x in PORTS + LINKS])
def test_a_copy_from_a_terminal_reads_the_same(samples, tmp_path, name):
    prompt = "\x1b[32mroot@gpu01\x1b[0m:~# "
    text = f"\ufeffLast login: Mon Jan  5 10:00:00\n{prompt}./report\n"
    text += f"{(samples / name).read_text().rstrip()}\n{prompt}\n"
    (copy := tmp_path / (samples / name).name).write_bytes(text.replace("\n", "\r\n").encode())
    clean, found = (inspect(x, 0).to_json(4e-9) | {"warnings": []} for x in (samples / name, copy))
    assert found == clean


def test_what_inspect_does_not_show(samples):
    folder = samples / "nvlink"
    for name, bond in {"a800": "NV8", "gb300-roce": "NV18"}.items():
        assert parse_matrix((folder / f"topo-m-{name}.txt").read_text())["gpu0"]["gpu1"] == bond
    gb200, gb300 = (parse_query((folder / f"smi-q-x-gb{n}.xml").read_text()) for n in (200, 300))
    assert {(x.fabric.health, x.rack) for x in gb200.gpus + gb300.gpus} == {(1, "1820000000001")}
    assert [gpu.address for gpu in gb300.gpus[::3]] == ["0008:06:00.0", "0019:06:00.0"]
