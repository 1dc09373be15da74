import pytest

from fabwatch.formats.ethtool import parse_interface, parse_statistics
from fabwatch.model.topology import Port

STATISTICS = """NIC statistics:
     rx_bytes: 5
     rx_bytes_phy: 700
     [0]: rx_discards: 1
     rx_crc_errors_phy: 3
     rx_symbol_err_phy: 3
     rx_bits: 40
     rx_err_lane_2_phy: 11
     rx_prio3_pause_duration: 1500000
     rx_prio4_pause_duration: 500000
     rx_bytes_phy: 1
"""


def values(text, **files):
    row = parse_interface(Port("host", "eth0"), parse_statistics(text), files)
    return {name: raw * how.scale for name, (raw, how) in row.counters.items()} | row.gauges


def test_the_physical_counters_are_preferred_and_never_added_up():
    expected = {"rx_bytes": 700, "rx_errors": 3, "corrected_bits_lane2": 11, "tx_stall_seconds": 2}
    assert values(STATISTICS) == expected


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"flags": "0x1003\n", "carrier": "1\n", "speed": "400000\n"}, (1, 1, 400)),
        ({"flags": "0x1003\n", "carrier": "1\n", "speed": "-1\n"}, (1, 1, None)),
        ({"flags": "0x1003\n", "carrier": "0\n", "speed": "10000\n"}, (1, 0, None)),
        ({"flags": "0x1002\n"}, (0, 0, None)),
    ],
)
def test_link_state(files, expected):
    assert tuple(map(values("", **files).get, ("enabled", "up", "speed_gbps"))) == expected


def test_the_kernel_counts_downs_for_a_driver_that_does_not():
    assert values("", carrier_down_count="4\n") == {"link_downs": 4}
    assert values("link_down_events_phy: 1", carrier_down_count="4\n") == {"link_downs": 1}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("mlx5-connectx4", {"link_downs": 0, "rx_bytes": 2202570777997, "corrected_bits": 0}),
        ("mlx5-bad-lane", {"corrected_bits_lane3": 17722623, "rx_errors": 386}),
        ("mlx5-pfc-lines", {"tx_stall_seconds": 608 * 1e-6}),
        ("bnxt_en", {"link_downs": 0, "rx_bytes": 4621497487696704 // 8, "rx_bits": None}),
        ("ice", {"rx_bytes": 848255752, "tx_bytes": 74057390445, "link_downs": None}),
        ("i40e", {"rx_bytes": 30388004820195, "rx_errors": 0}),
    ],
)
def test_real_drivers(samples, name, expected):
    found = values((samples / f"ethernet/ethtool-S-{name}.txt").read_text())
    assert {key: found.get(key) for key in expected} == expected
