import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fabwatch.formats.infiniband.mlxlink import parse_mlxlink
from fabwatch.formats.infiniband.mlxlink_values import parse_port
from fabwatch.formats.text import decode
from fabwatch.model.topology import Port
from fabwatch.offline.inspection import inspect
from fabwatch.util.errors import InputError, ParseError
from tests.support.mlxlink import output

TEXT = """\
root@gpu01:~# mlxlink -d lid-5 -p 17/1 -m -c

Operational Info
----------------
State                           : \x1b[32mActive\x1b[0m
Physical state                  : LinkUp
Speed                           : IB-HDR
Width                           : 2x
Enabled Link Speed              : 0x00000075 (HDR,EDR,FDR,QDR,SDR)
Module State                    : Ready state
Cable Technology                : 850 nm VCSEL
Cable Type                      : Active cable (active copper / optics)
Vendor Serial Number            : MT01
Temperature [C]                 : 51 [-10..80]
Rx Power Current [dBm]          : 0.5,-1.5,-inf,-40 [-12..6]

Physical Counters and BER Info
------------------------------
Symbol Errors                   : 2
Effective Physical Errors       : N/A
Effective Physical BER          : 15E-255
Raw Physical Errors Per Lane    : 9007199254740993,7,0,0
Raw Physical BER                : 2E-9
Link Down Counter               : 255

Histogram of FEC Errors
-----------------------
Header                          : Range     Occurrences
Bin 1                           : [1]       40
Bin 2                           : [2:3]     5
"""


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "saved.txt").write_bytes(text.encode())
        return inspect(tmp_path / "saved.txt", 0).to_json(4e-9)

    return read


@pytest.mark.parametrize(
    "text",
    [
        TEXT,
        "\ufeff" + TEXT.replace("\n", " \r\n"),
        re.sub(r"(?m)^", "[2026-01-31 14:00:00] ", TEXT),
        re.sub(r" +:", "\t:", TEXT),
    ],
    ids=["plain", "windows", "logged", "tabs"],
)
def test_a_split_port_has_only_its_own_lanes(read, text):
    assert read(text)["ports"] == [
        {
            "node": "lid-5",
            "port": "17/1",
            "module": {"serial": "MT01", "medium": "optical"},
            "saturated": ["link_downs"],
            "values": {
                **{"up": 1, "enabled": 1, "lanes": 2, "speed_gbps": 100, "link_downs": 255},
                **{"symbol_errors": 2, "raw_ber": 2e-9, "effective_ber": 0, "fec_bin1": 40},
                "corrected_bits": 2**53 + 8,
                "corrected_bits_lane0": 2**53 + 1,
                "corrected_bits_lane1": 7,
                **{"temperature_celsius": 51, "temperature_max_celsius": 80},
                **{"rx_power_dbm": -1.5, "rx_power_dbm_lane0": 0.5, "rx_power_dbm_lane1": -1.5},
                **{"rx_power_min_dbm": -12, "rx_power_max_dbm": 6},
            },
        }
    ]


def test_a_lane_in_use_that_is_dark_is_the_worst(read):
    assert read(TEXT.replace(": 2x", ": 4x"))["ports"][0]["values"]["rx_power_dbm"] == -40


def test_a_port_that_is_down_has_a_reason_and_no_speed(read):
    text = (
        "Operational Info\nState : Polling\nSpeed : N/A\nWidth : N/A\nStatus Opcode : 1024\n"
        "Recommendation : Cable is unplugged\nVendor Name : N/A\nRaw Physical BER : N/A\n"
    )
    (port,) = read(text)["ports"]
    assert port["values"] == {"up": 0, "enabled": 1}
    assert port["down_reason"] == "Cable is unplugged"
    assert "module" not in port


@pytest.mark.parametrize("errors", [(1, "N/A", 3, 4), (1, 2, 3)])
def test_lanes_are_summed_only_if_all_are_known(read, errors):
    values = read(output(errors))["ports"][0]["values"]
    assert values["corrected_bits_lane2"] == 3
    assert "corrected_bits" not in values


def test_a_loop_over_devices_and_a_parallel_shell_give_a_port_each(read):
    loop = f"== mlx5_0 ==\n{output((1, 1, 1, 1))}\n$ mstlink -d mlx5_3 -c --json\n{output()}\n$ "
    sums = {x["port"]: x["values"]["corrected_bits"] for x in read(loop)["ports"]}
    assert sums == {"mlx5_0": 4, "mlx5_3": 100}
    shell = "a: State : Active\nb: State : Polling\nb: Raw Physical BER : N/A\na: Width : 2x\n"
    shell += "a: Raw Physical BER : 1E-9\n"
    assert {x["node"]: x["values"].get("lanes") for x in read(shell)["ports"]} == {
        "a": 2,
        "b": None,
    }


def test_a_failure_is_passed_on(read):
    found = read(json.dumps({"result": None, "status": {"code": 1, "message": "No such\ndevice"}}))
    assert found["ports"] == []
    assert found["warnings"] == ["the tool failed: No such device"]


def test_a_bad_number_names_its_line(read):
    with pytest.raises(InputError, match="line 23: Raw Physical BER: expected numbers"):
        read(TEXT.replace("2E-9", "2E"))


JUNK = st.sampled_from(["", '"', "\n", ",", "[", "{", "}", "9" * 5000, "e999", "inf", "[" * 5000])


@pytest.mark.parametrize("text", [decode(TEXT.encode()), output()], ids=["text", "json"])
@given(at=st.integers(0, 1500), length=st.sampled_from([0, 1, 5, 9999]), junk=JUNK | st.text())
def test_garbled_output_parses_or_names_a_line(text, at, length, junk):
    at %= len(text)
    try:
        readings = parse_mlxlink(text[:at] + junk + text[at + length :]).readings
        rows = [parse_port(Port("a", "1"), each.fields) for each in readings]
    except ParseError as error:
        assert re.match(r"line \d+: ", str(error))  # noqa: PT017
    else:
        assert json.dumps([row.gauges for row in rows], allow_nan=False)
