"""Real output of gNMI and of exporters, and what becomes of it when it is garbled."""

import json
import re
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fabwatch.formats.prometheus.exposition import parse_exposition
from fabwatch.formats.prometheus.promql import parse_matrix
from fabwatch.formats.targets import parse_file_sd
from fabwatch.offline.inspection import inspect, telemetry
from fabwatch.offline.inspection.contents import InputFile
from fabwatch.offline.inspection.readers import READERS
from fabwatch.util.errors import InputError, ParseError
from fabwatch.util.units import iso_time
from tests.support.gnmi import interface, neighbour
from tests.support.telemetry import gnmic, links_of, ports_of

# Each file's format, its number of ports, and values of some of them.
SAMPLES = {
    "gnmi/subscribe-oc-counters.json": ("gnmi", 1, {"switch:Ethernet35": {"rx_errors": 0}}),
    "gnmi/subscribe-juniper-optics.json": ("gnmi", 1, {"switch:et-0/0/0": {
        "temperature_celsius": 36.66, "rx_power_dbm_lane0": -0.07, "rx_power_dbm_lane3": 1.53,
        "rx_power_min_dbm": -13}}),
    # The sum over its queues, of which queue 0 has 97812973.
    "gnmi/subscribe-juniper-queues.json": ("gnmi", 1, {"switch:xe-0/0/0:0": {
        "tx_packets": 452636989}}),
    "gnmi/subscribe-ciena-counters.json": ("gnmi", 1, {"switch:1": {
        "rx_discards": 236, "rx_bytes": 95890972327359, "link_downs": 0}}),
    "gnmi/subscribe-cisco-xe-json-ietf.json": ("gnmi", 2, {"switch:FortyGigabitEthernet1/1/1": {
        "values": {}}}),
    "gnmi/subscribe-huawei-delete.json": ("gnmi", 1, {"switch:Eth-Trunk5.1234": {"up": 0}}),
    "gnmi/gnmic-arista-subscribe-counters.json": ("gnmi", 73, {"10.20.30.67:Management1": {
        "rx_discards": 0}}),
    "gnmi/gnmic-arista-get-state.json": ("gnmi", 1, {"switch:Ethernet1": {
        "up": 1, "rx_bytes": 111398}}),
    "gnmi/gnmic-arista-get-native-dom.json": ("gnmi", 1, {"switch:Ethernet49": {
        "temperature_celsius": pytest.approx(20.03125, abs=1e-4), "temperature_max_celsius": 70}}),
    "prometheus/dcgm-exporter-4gpu-new-labels.prom": ("dcgm-exporter", 8, {
        f"node-b:gpu{gpu}/pcie": {"link_replays": 0} for gpu in range(4)}),
    "prometheus/dcgm-exporter-a800-mig-bad-values.prom": ("dcgm-exporter", 8, {
        f"gpu-host-35:gpu{gpu}/links": {"values": {}} for gpu in range(8)}),
    "prometheus/node-exporter-full.prom": ("node-exporter", 4, {
        "host:mlx4_0": {"tx_wait_ticks": 4294967295, "tx_discards": 5, "speed_gbps": 40,
                        "saturated": ["tx_wait_ticks", "tx_stall_seconds"]},
        "host:eth0": {"link_downs": 1, "speed_gbps": 1}}),
    "prometheus/node-exporter-ethtool.prom": ("node-exporter", 1, {"host:eth0": {
        "rx_packets": 1260062}}),
    "prometheus/infiniband-exporter-switch.prom": ("infiniband-exporter", 6, {"ib-i4l1s01:1": {
        "guid": "0x506b4b03005c2740", "link_downs": 1, "tx_wait_ticks": 41864608}}),
    "prometheus/infiniband-exporter-hca.prom": ("infiniband-exporter", 3, {"o0002:HCA-1": {
        "guid": "0x7cfe9003003b4b96", "speed_gbps": 100}}),
}  # fmt: skip


@pytest.mark.parametrize("name", SAMPLES)
def test_a_sample_gives_the_values_that_its_source_states(samples, name):
    format, count, expected = SAMPLES[name]
    contents = inspect(samples / name, 0)
    ports = ports_of(contents.values)
    assert contents.format == format
    assert len(ports) == count
    assert {port: {x: ports[port][x] for x in each} for port, each in expected.items()} == expected


@pytest.mark.parametrize(
    ("name", "ends"),
    [("switch", {"ib-i1l1s01:10", "o0001:HCA-1"}), ("hca", {"ib-i1l1s01:11", "o0002:HCA-1"})],
)
def test_infiniband_exporter_gives_cables(samples, name, ends):
    assert ends in links_of(inspect(samples / f"prometheus/infiniband-exporter-{name}.prom", 0))


def test_lines_with_text_for_a_value_are_skipped_and_counted(samples):
    path = samples / "prometheus/dcgm-exporter-a800-mig-bad-values.prom"
    assert len(parse_exposition(path.read_text(), bool).series) == 29
    assert "skipped 10 lines" in inspect(path, 0).warnings[0]


def test_a_capture_is_as_old_as_its_newest_leaf(samples):
    contents = inspect(samples / "gnmi/gnmic-arista-subscribe-counters.json", 0)
    assert iso_time(contents.taken_at).startswith("2021-03-19T01:10:04")


ELEMENTS = [{"name": "interfaces"}, {"name": "interface", "key": {"name": "e1"}}, {"name": "state"}]
UPDATES = [
    {"path": {"elem": [{"name": "oper-status"}]}, "val": {"jsonVal": "IlVQIg=="}},
    {"path": {"elem": [{"name": "counters"}, {"name": "in-octets"}]}, "val": {"uintVal": "5"}},
]
FILES = {
    "gnmic": gnmic(interface("e1") | neighbour("e1", "gpu01", "ens1")),
    "protobuf": json.dumps(
        {"update": {"timestamp": "17", "prefix": {"elem": ELEMENTS}, "update": UPDATES}}, indent=1
    ),
    "exposition": """\
node_infiniband_physical_state_id{device="mlx5_0",port="1"} 5 1700000000000
node_network_flags{device="eth0"} 4099
node_ethtool_received_prio3_pause_duration{device="eth0"} 7
DCGM_FI_DEV_NVLINK_REPLAY_ERROR_COUNT_L1{gpu="0",Hostname="h"} 1
infiniband_hca_raw_rate_bytes_per_second{guid="0x20"} 1.25e+10
infiniband_hca_uplink_info{guid="0x20",port="1",uplink="s",uplink_guid="0x10",uplink_port="7"} 1
fabwatch_link_info{node="a",port="1",peer_node="b",peer_port="2"} 1
""",
}
JUNK = st.one_of(
    st.text(max_size=4),
    st.sampled_from(
        [*'"\n,-[]{}\\', "9" * 5000, "e999", "NaN", "null", "[" * 5000, "0", "[]", "{}"]
    ),
)
CUTS = {"at": st.integers(0, 9999), "length": st.sampled_from([0, 1, 5, 9999]), "junk": JUNK}


def garbled(text, at, length, junk):
    at %= len(text)
    return text[:at] + junk + text[at + length :]


@pytest.mark.parametrize("name", FILES)
@given(**CUTS)
def test_a_garbled_file_is_read_or_refused_with_a_line(tmp_path_factory, name, at, length, junk):
    text = garbled(FILES[name], at, length, junk)
    file, refusal = (
        InputFile(tmp_path_factory.getbasetemp(), text.encode(), text, 0),
        "line 1: none",
    )
    try:
        readers = (x for x in READERS if x.read in (telemetry.read_gnmi, telemetry.read_exposition))
        for contents in filter(None, (x.try_read(file) for x in readers)):
            json.dumps(contents.to_json(4e-9), allow_nan=False)
    except InputError as error:
        refusal = str(error)
    assert re.match(r"line \d+: ", refusal)


@pytest.mark.parametrize(
    "text",
    ['[{"targets": ["a:1"], "labels": {"a": "b"}}]', "- targets: [a]\n  labels:\n    a: b\n"],
)
@given(**CUTS)
def test_a_garbled_file_sd_raises_only_a_parse_error(text, at, length, junk):
    with suppress(ParseError):
        assert all(x.host and x.port for x in parse_file_sd(garbled(text, at, length, junk), 1))


@given(**CUTS)
def test_a_garbled_reply_from_prometheus_raises_only_a_parse_error(at, length, junk):
    result = [{"metric": {"a": "b"}, "values": [[1.5, "2"], [3, "NaN"]]}]
    text = json.dumps({"status": "success", "data": {"resultType": "matrix", "result": result}})
    with suppress(ParseError):
        found, _ = parse_matrix(garbled(text, at, length, junk).encode())
        assert all(each.times.shape == each.values.shape for each in found)
