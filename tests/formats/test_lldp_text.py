import textwrap

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fabwatch.formats.ethernet.lldp import Neighbour, parse_plain_lldp
from fabwatch.offline.inspection import inspect
from fabwatch.util.errors import ParseError

RULE = "-" * 79
NONE = f"{RULE}\nLLDP neighbors:\n{RULE}\n"
TEXT = f"""{NONE}\
Interface:    eth0, alias: rail 0, left, via: LLDP, RID: 1, Time: 0 day, 00:03:34
  Chassis:
    ChassisID:    mac 02:00:00:00:00:01
    SysName:      leaf01.example.org
    SysDescr:     A switch with a long description
                  SysName: not its name
                  {RULE}
    Capability:   Bridge, on
  Port:
    PortID:       local 535
    PortDescr:    et-0/0/15
    Port is aggregated. PortAggregID: 15
{RULE}
Interface:    eth0, via: LLDP, RID: 2, Time: 0 day, 00:03:34
  Chassis:
    ChassisID:    mac 02:00:00:00:00:02
    SysName:      guest
    Capability:   Bridge, off
    Capability:   Station, on
  Port:
    PortID:       mac 02:00:00:00:00:02
  LLDP-MED:
    Capability:   Bridge, on
{RULE}
Interface:    eth1, via: LLDP
  Chassis:
    ChassisID:    mac 02:00:00:00:00:03
  Port:
    PortID:       ifname swp12
{RULE}
"""
HEARD = {
    "eth0": Neighbour("leaf01", "et-0/0/15", True),
    "eth1": Neighbour("02:00:00:00:00:03", "swp12", True),
}


def links(tmp_path, text):
    (path := tmp_path / "saved").write_bytes(text.encode())
    return {str(link.a): str(link.b) for link in inspect(path, 0).links}


@pytest.mark.parametrize(
    "text",
    [
        TEXT,
        TEXT.removeprefix(NONE),
        TEXT.replace("\n", "\r\n"),
        textwrap.indent(f"$ lldpctl\n{TEXT}$ ", "    "),
    ],
    ids=["whole", "no title", "CRLF", "pasted"],
)
def test_the_switch_on_each_interface_is_read(tmp_path, text):
    assert links(tmp_path, text) == {f"host:{x}": f"{y.node}:{y.port}" for x, y in HEARD.items()}


def test_an_interface_that_hears_two_switches_is_named(tmp_path):
    (path := tmp_path / "saved").write_text(TEXT + TEXT.replace("leaf01", "leaf02"))
    (warning,) = inspect(path, 0).warnings
    assert (
        warning == "skipped eth0, which has several neighbours: leaf01:et-0/0/15, leaf02:et-0/0/15"
    )


def test_many_hosts_and_none_heard(tmp_path):
    assert links(tmp_path, NONE) == {}
    printed = {"n1": TEXT, "n2": NONE}
    pdsh = "".join(textwrap.indent(text, f"{host}: ") for host, text in printed.items())
    assert set(links(tmp_path, pdsh)) == {"n1:eth0", "n1:eth1"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TEXT[: TEXT.index("swp12") + 4], "line 28: .* cut off"),
        (TEXT.replace("PortID:       ifname swp12", ""), "line 28: .* on eth1 has no port id"),
        (TEXT.replace("eth1, via", "eth1"), "line 28: expected a neighbour"),
    ],
    ids=["cut off", "no port", "no protocol"],
)
def test_damage_is_named(text, message):
    with pytest.raises(ParseError, match=message):
        parse_plain_lldp(text)


@given(at=st.integers(0, len(TEXT)), gap=st.integers(0, 40), junk=st.text(max_size=5))
def test_garbled_text_gives_whole_neighbours_or_a_line(at, gap, junk):
    try:
        heard = parse_plain_lldp(TEXT[:at] + junk + TEXT[at + gap :])
        valid = all(each.node and each.port for each in heard.values())
    except ParseError as error:
        valid = str(error).startswith("line ")
    assert valid
