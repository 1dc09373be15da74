"""Firmware, lengths and months of manufacture, in each tool's output."""

import pytest

from fabwatch.formats.module_facts import month, version
from fabwatch.offline.inspection import inspect
from tests.support.telemetry import gnmic

MLXLINK = """Operational Info
State                 : Active
Firmware Version      : 28.39.0100
Cable Type            : {}
Transfer Distance [m] : 30
FW Version            : 46.140.2
Manufacturing Date    : 09_04_25
"""
ETHTOOL = "\tIdentifier : 0x11 (QSFP28)\n\tVendor PN : A1\n\tDate code : 25040917\n\t{}\n"
QSFP = "Connector : {}\n\tLength (Copper or Active cable) : 30m"
DB_CSV = """START_NODES
NodeDesc,NumPorts,NodeType,NodeGUID
"gpu01 mlx5_0",1,1,0x10
END_NODES
START_NODES_INFO
NodeGUID,FWInfo_Extended_Major,FWInfo_Extended_Minor,FWInfo_Extended_SubMinor
0x10,0x0000001c,0x00000027,0x00000064
END_NODES_INFO
START_CABLE_INFO
NodeGuid,PortNum,TypeDesc,LengthCopperOrActive,FWVersion,DateCode
0x10,1,"Copper cable- unequalized","2 m",N/A,"2025-04-09"
END_CABLE_INFO
"""
IBSTAT = "CA 'mlx5_0'\n\tFirmware version: 28.39.0100\n\tPort 1:\n\t\tState: Active\n"
UFM = """\
timestamp,Node_GUID,Port_Number,phy_state,cable_type,cable_length,cable_fw_version,fw_version
1800000000000000,0x20,1,5,Active cable,30 m,46.140.2,{}
"""
GNMI = {
    "/interfaces/interface[name=Ethernet1]/state/transceiver": "Xcvr1",
    "/interfaces/interface[name=Ethernet1]/state/oper-status": "UP",
    "/components/component[name=Xcvr1]/state/firmware-version": "46.140.2",
    "/components/component[name=Xcvr1]/transceiver/state/date-code": "2025-04-09T00:00:00Z",
}
OWN, ITS, MADE = "28.39.100", "46.140.2", "2025-04"


@pytest.mark.parametrize(
    ("content", "facts"),
    [
        (MLXLINK.format("Active cable (active copper / optics)"), (OWN, ITS, 30, MADE)),
        (MLXLINK.format("Optical Module (separated)"), (OWN, ITS, None, MADE)),
        (ETHTOOL.format(QSFP.format("0x23 (No separable connector)")), (None, None, 30, MADE)),
        (ETHTOOL.format(QSFP.format("0x0c (MPO Parallel Optic)")), (None, None, None, MADE)),
        (ETHTOOL.format("Cable assembly length : 1.50km"), (None, None, 1.5, MADE)),
        (ETHTOOL.format("Active firmware version : 46.140"), (None, "46.140", None, MADE)),
        (DB_CSV, (OWN, None, 2, MADE)),
        (DB_CSV.replace("0x00000027", "broken"), (None, None, 2, MADE)),
        (IBSTAT, (OWN, None, None, None)),
        (UFM.format("28.39.0100"), (OWN, ITS, 30, None)),
        (UFM.format("472318052"), (None, ITS, 30, None)),
        (gnmic(GNMI), (None, ITS, None, MADE)),
    ],
    ids=lambda value: str(value) if isinstance(value, tuple) else "",
)
def test_each_tools_facts(tmp_path, content, facts):
    (tmp_path / "saved").write_bytes(content.encode() if isinstance(content, str) else content)
    (port,) = inspect(tmp_path / "saved", 0).to_json(1)["ports"]
    module = map(port.get("module", {}).get, ("firmware", "length_m", "made"))
    assert (port.get("firmware"), *module) == facts


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" 28.39.1002 (MT_0000000838)", "28.39.1002"),
        ("228.0.128.0/pkg 228.1.111.0", "228.0.128.0"),
        ("4.20 0x80017785 1.3346.0", "4.20"),
        *((x, None) for x in ("N/A", "0.0.0", "XX.XX.XXX", "")),
    ],
)
def test_a_version_has_one_spelling(text, expected):
    assert version(text) == expected


@pytest.mark.parametrize("text", ["000000", "251309", "________", "09-04-25", "N/A"])
def test_a_blank_or_doubtful_date_code_is_unknown(text):
    assert month(text) is None
