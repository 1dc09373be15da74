"""gNMI replies, as saved and as they come off the wire."""

import json
import struct

import pytest
from google.protobuf.json_format import MessageToJson
from pygnmi.spec.v080 import gnmi_pb2

from fabwatch.formats.gnmi.messages import parse_notification
from fabwatch.formats.gnmi.paths import PathRule, PathTable
from fabwatch.formats.gnmi.saved import parse_saved
from fabwatch.util.errors import InputError
from tests.support.gnmi import interface, neighbour, path_message
from tests.support.telemetry import gnmic, inspected, links_of, ports_of

PORT = "/interfaces/interface[name=Ethernet1/1]"
MODULE = "/components/component[name=Xcvr1]"


def lane(index, rx, tx=1.0, bias=7.0):
    start = f"{MODULE}/transceiver/physical-channels/channel[index={index}]/state"
    levels = {"input-power": rx, "output-power": tx, "laser-bias-current": bias}
    return {f"{start}/{name}/instant": level for name, level in levels.items()}


def limit(severity, name, level):
    key = f"severity=openconfig-alarm-types:{severity}"
    return {f"{MODULE}/transceiver/thresholds/threshold[{key}]/state/{name}": level}


def read(folder, leaves):
    leaves = {f"{PORT}/state/transceiver": "Xcvr1"} | leaves
    return ports_of(inspected(folder, gnmic(leaves)).values)["leaf1:Ethernet1/1"]


def test_a_port_gets_its_modules_identity_limits_and_worst_lane(tmp_path):
    port = read(
        tmp_path,
        lane(0, -1.5) | lane(1, "-inf") | lane(2, -40, -40, 0)
        | limit("WARNING", "input-power-lower", -8) | limit("CRITICAL", "input-power-lower", -10)
        | limit("WARNING", "module-temperature-upper", 70)
        | {f"{MODULE}/state/temperature/instant": "41.5", f"{MODULE}/state/serial-no": "S1"}
        | {f"{MODULE}/transceiver/state/vendor": "Acme  "}
        | {f"{MODULE}/transceiver/state/serial-no": " "},
    )  # fmt: skip
    assert port["module"] == {"vendor": "Acme", "serial": "S1"}
    assert port["rx_power_dbm_lane0"] == -1.5
    assert port["rx_power_dbm_lane1"] == -40
    assert port["rx_power_dbm"] == -40
    assert port["tx_power_dbm"] == 1
    assert port["bias_ma"] == 7
    assert not any(name.endswith("lane2") for name in port)
    assert port["rx_power_min_dbm"] == -10
    assert port["temperature_max_celsius"] == 70
    assert port["temperature_celsius"] == 41.5


def test_a_split_port_gets_only_its_own_lanes(tmp_path):
    whole = {f"{MODULE}/transceiver/state/fec-corrected-bits": 9}
    own = {f"{PORT}/state/physical-channel": [2, 3]}
    port = read(tmp_path, lane(0, -20) | lane(2, -2) | lane(3, -3) | whole | own)
    assert port["rx_power_dbm"] == -3
    assert not {"rx_power_dbm_lane0", "corrected_bits"} & port.keys()


def test_a_coherent_module_is_followed_to_its_optical_and_logical_channels(tmp_path):
    optical = "/components/component[name=Och1]"
    logical = "/terminal-device/logical-channels/channel[index=4001]"
    assigned = f"{logical}/logical-channel-assignments/assignment[index=1]/state/optical-channel"
    leaves = {
        f"{optical}/state/parent": "Xcvr1",
        f"{optical}/optical-channel/state/frequency": 193100000,
        f"{optical}/optical-channel/state/input-power/instant": -9.5,
        f"{MODULE}/state/parent": "Och1",  # A loop must not hang it.
        assigned: "Och1",
        f"{logical}/otn/state/pre-fec-ber/instant": "0.002",
        f"{logical}/otn/state/fec-uncorrectable-blocks": "3",
    }
    port = read(tmp_path, leaves)
    assert port["module"] == {"medium": "coherent"}
    assert port["values"] == {"rx_power_dbm": -9.5, "raw_ber": 0.002, "uncorrected_codewords": 3}


def test_a_port_with_no_module_has_no_readings(tmp_path):
    port = read(tmp_path, lane(0, 0.0) | {f"{MODULE}/transceiver/state/present": "NOT_PRESENT"})
    assert port["values"] == {}


@pytest.mark.parametrize("blank", ["NA", 2**64 - 1, -1, True, "1e999", [1]])
def test_a_blank_counter_is_missing_and_no_other_stands_in(tmp_path, blank):
    counters = {"state/counters/in-fcs-errors": blank, "ethernet/state/counters/in-crc-errors": 4}
    assert read(tmp_path, {f"{PORT}/{x}": n for x, n in counters.items()})["values"] == {}


def test_a_json_subtree_gives_exact_counters_and_adds_up_queues(tmp_path):
    queues = [{"name": name, "state": {"ecn-marked-pkts": "4"}} for name in "01"]
    state = {"oc-if:oper-status": "LOWER_LAYER_DOWN", "counters": {"in-octets": str(2**63 + 1)}}
    tree = {
        "oc-if:interfaces": {"interface": [{"name": "Ethernet1/1", "state": state}]},
        "qos": {
            "interfaces": {
                "interface": [
                    {"interface-id": "Ethernet1/1", "output": {"queues": {"queue": queues}}}
                ]
            }
        },
    }
    assert read(tmp_path, {"/": tree})["values"] == {"up": 0, "rx_bytes": 2**63 + 1, "ecn_marks": 8}


def test_only_a_clear_neighbour_makes_a_cable(tmp_path):
    leaves = (
        neighbour("e1", "gpu01", "ens1") | neighbour("e2", "a", "1") | neighbour("e2", "b", "1", 2)
    )
    leaves |= neighbour("e3", "localhost", "eth0") | neighbour("e4", "localhost", "eth0")
    assert links_of(inspected(tmp_path, gnmic(leaves))) == {frozenset({"leaf1:e1", "gpu01:ens1"})}


@pytest.mark.parametrize(
    ("typed", "value"),
    [
        ({"uint_val": 2**63}, 2**63),
        ({"double_val": -2.5}, -2.5),
        ({"decimal_val": {"digits": -250, "precision": 2}}, -2.5),
        ({"bytes_val": struct.pack(">f", -2.5)}, -2.5),
        ({"json_val": b'"-2.5"'}, -2.5),
    ],
)
@pytest.mark.parametrize("snake_case", [True, False])
def test_the_wire_and_protobufs_json_agree(typed, value, snake_case):
    update = {"path": path_message("/oc:b/c"), "val": typed}
    message = gnmi_pb2.Notification(prefix=path_message("/a[z=1][y=2]"), update=[update])
    text = MessageToJson(message, preserving_proto_field_name=snake_case)
    for notification in (parse_notification(message), *parse_saved(text)):
        ((path, found),) = notification.updates
        assert path == "a[y=2][z=1]/b/c"
        assert float(found) == value


def test_one_broken_value_on_the_wire_spares_the_others():
    updates = [{"path": path_message("/a"), "val": {"json_val": x}} for x in (b"{", b"7")]
    assert parse_notification(gnmi_pb2.Notification(update=updates)).updates == [("a", 7)]


def test_gnmics_events_are_read(tmp_path):
    tags = {"interface_name": "Ethernet1", "source": "leaf2.example.org:6030"}
    values = {"/interfaces/interface/state/counters/in-octets": "5"}
    contents = inspected(
        tmp_path, json.dumps([{"timestamp": 17 * 10**17, "tags": tags, "values": values}])
    )
    assert ports_of(contents.values)["leaf2:Ethernet1"]["rx_bytes"] == 5
    assert contents.taken_at == pytest.approx(1.7e9)


def test_a_prompt_crlf_and_a_farewell_change_nothing(tmp_path):
    clean = gnmic(interface("Ethernet1"))
    pasted = f"\ufeff[me@host ~]$ gnmic subscribe\n{clean}\nreceived signal".replace("\n", "\r\n")
    assert ports_of(inspected(tmp_path, pasted).values) == ports_of(
        inspected(tmp_path, clean).values
    )


def test_a_cut_off_file_names_its_line(tmp_path):
    lines = gnmic(interface("Ethernet1")).splitlines()
    with pytest.raises(InputError, match="line 20: broken or cut-off JSON"):
        inspected(tmp_path, "\n".join(lines[:20]))


def test_a_sites_path_is_asked_for_up_to_what_the_switch_would_not_understand():
    rule = PathRule(path="eos_native:/Sysdb/x[kind=a][id=*]/{port}/errors", value="rx_errors")
    table = PathTable([rule])
    asked = table.subscriptions("cumulus", "openconfig")
    assert asked[-1][1:3] == ("eos_native", [("Sysdb", {}), ("x", {"kind": "a"})])
    assert {x.origin for x in asked if x.path.endswith("phy")} == {""}
    assert table.meaning("Sysdb/x[id=7][kind=a]/Ethernet1/1/errors").port == "Ethernet1/1"


@pytest.mark.parametrize(
    ("status", "logical", "up", "active"),
    [
        ("UP", "ACTIVE", 1, 1),
        ("DOWN", "Initialize", 1, 0),
        ("UP", "ARMED", 1, 0),
        ("DOWN", "DOWN", 0, None),
        ("DORMANT", "", 0, None),
    ],
)
def test_a_port_that_carries_no_data_says_so(tmp_path, status, logical, up, active):
    leaves = {"state/oper-status": status, "infiniband/state/logical-port-state": logical}
    port = read(tmp_path, {f"{PORT}/{path}": text for path, text in leaves.items()})
    assert port["up"] == up
    assert port.get("active") == active
