import pytest

from fabwatch.formats.ethernet.ethtool import parse_interface, parse_statistics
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


def test_repeated_and_oddly_spelt_names():
    odd = """Tx Queue#: 0
       pkts rx err: 1
     Tx Queue#: 1
       pkts rx err: 2
     rx-0.rx_bytes: 3
     [1]: rx_bytes: 4
     RX Bytes (phy) : 50\r
     rx_bytes_phy: 60
     Rx-CRC-Errors: 7
     rx_prio3_pause: 8
     RX_prio3_pause: 8
     rx_prio4_pause: 1
     größe: 1
     tx_bytes: 18446744073709551615
     tx_packets: -1
"""
    assert values(odd) == {"rx_bytes": 50, "rx_errors": 7, "rx_pause_frames": 9}


@pytest.mark.parametrize(
    "text",
    [
        pytest.param("rx_prio3_pause: 5\nrx_global_pause: 2\nrx_pause_ctrl_phy: 2", id="mlx5"),
        pytest.param(
            "rx_pfc_frames: 5\nrx_pause_frames: 2\nrx_pfc_ena_frames_pri3: 5", id="bnxt_en"
        ),
        pytest.param(
            "rx_priority_3_xoff.nic: 5\nlink_xoff_rx.nic: 2\nlink_xon_rx.nic: 9", id="ice"
        ),
        pytest.param(
            "port.rx_priority_3_xoff: 5\nport.link_xoff_rx: 2\nport.rx_priority_3_xon_2_xoff: 1",
            id="i40e",
        ),
    ],
)
def test_pause_frames_of_all_priorities_are_counted_once(text):
    assert values(text) == {"rx_pause_frames": 7}
