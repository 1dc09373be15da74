import pytest

from fabwatch.formats.infiniband.iblinkinfo import parse_iblinkinfo
from fabwatch.formats.infiniband.port_counters import parse_ibqueryerrors
from fabwatch.formats.infiniband.smpquery import parse_manager_lids, parse_portinfo, parse_sminfo
from fabwatch.util.errors import ParseError

ERRORS = """Errors for 0x10 "leaf"
   GUID 0x10 port ALL: [SymbolErrorCounter == 9]
   GUID 0x10 port 3: [LinkDownedCounter == 255] [VL15Dropped == 2]
   GUID 0x10 port 4: [LinkDownedCounter == 255 (255.000)] [PortXmitData == 8 (  infPB)]
## Summary: 2 nodes checked, 1 bad nodes found
##          1 PMA query failures
"""
WARNING = "ibwarn: [1] print_errors: IB_GSI_PORT_COUNTERS query failed on a, b, Lid 7 port 1"


def stuck(values):
    return [(each.value, raw * each.scale, raw == each.ceiling) for each, raw in values]


def test_ibqueryerrors_tells_narrow_counters_from_wide_ones():
    report = parse_ibqueryerrors(ERRORS, WARNING)
    assert {port: stuck(values) for port, values in report.ports.items()} == {
        (0x10, 3): [("link_downs", 255, True), ("vl15_dropped", 2, False)],
        (0x10, 4): [("link_downs", 255, False), ("tx_bytes", 32, False)],
    }
    assert report.failed == {(7, 1)}


@pytest.mark.parametrize(("stdout", "stderr"), [(ERRORS, ""), (ERRORS.partition("##")[0], WARNING)])
def test_ibqueryerrors_that_cannot_vouch_for_absent_ports_is_refused(stdout, stderr):
    with pytest.raises(ParseError):
        parse_ibqueryerrors(stdout, stderr)


def test_real_ibqueryerrors(samples):
    text = (samples / "infiniband/ibqueryerrors/sx6036-saturated.txt").read_text()
    ports = parse_ibqueryerrors(text, "").ports
    assert len(ports) == 14
    assert ("symbol_errors", 65535, True) in stuck(ports[0x2C903006E29B0, 5])


def test_iblinkinfo():
    text = (
        '0x10 "  leaf 7" 3  1[  ] ==( 4X   106.25 Gbps Active/  LinkUp)==>  0x21 5 1[  ] "a" ( )\n'
        '0x10 "  leaf 7" 3  2[  ] ==( 1X 10.0 Gbps (FDR10) Initialize/  LinkUp)==> "Port not"\n'
        '0x10 "  leaf 7" 3  3[  ] ==(               Down/Disabled)==>          [  ] "" ( )\n'
    )
    assert parse_iblinkinfo(text) == {
        (0x10, 1): {"up": 1, "active": 1, "enabled": 1, "lanes": 4, "speed_gbps": 400},
        (0x10, 2): {"up": 1, "active": 0, "enabled": 1, "lanes": 1, "speed_gbps": 10},
        (0x10, 3): {"up": 0, "enabled": 0},
    }


def test_smpquery():
    text = (
        "LinkWidthActive:....2X\nPhysLinkState:....LinkUp\nLinkSpeedActive:....10.0 Gbps\n"
        "LinkSpeedExtActive:....53.125 Gbps\nLinkSpeedExtSupported:....106.25 Gbps\n"
    )
    assert parse_portinfo(text) == {"up": 1, "enabled": 1, "lanes": 2, "speed_gbps": 100}
    assert parse_portinfo("smpquery: iberror: failed: operation portinfo") == {}
    assert parse_portinfo(text + "LinkState:....Armed")["active"] == 0


def test_sminfo_and_saquery():
    text = "sminfo: sm lid 7 sm guid 0xab, activity count 9 priority 5 state 2 SMINFO_STANDBY\n"
    assert parse_sminfo(text) == (0xAB, 7, 5, "standby", None)
    assert parse_sminfo("sminfo: iberror: failed: query") is None
    listed = "IsSM ports\nEndPortLid....1\nEndPortLid....12\nIsSMdisabled ports\nEndPortLid....3\n"
    assert parse_manager_lids(listed) == {1, 12}
