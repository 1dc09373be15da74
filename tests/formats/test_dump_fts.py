from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fabwatch.formats.infiniband.dump_fts import HEADER, parse_dump_fts
from fabwatch.util.errors import ParseError

BRIEF = """\
Unicast lids [0x0-0xb] of switch DR path slid 0; dlid 0; 0,1 guid 0x0000000000000010 (MF0;leaf01:X/U1):
  Lid  Out   Destination
       Port     Info
0x0001 000
0x0002 017
0x000b 129
3 valid lids dumped
"""  # noqa: E501
OPENSM = """\
Unicast lids [0-11] of switch Lid 1 guid 0x0000000000000010 ('MF0;leaf01:X/U1'):
0x0001 000 # Switch portguid 0x0000000000000010: 'MF0;leaf01:X/U1'
0x0002 017 # Channel Adapter portguid 0x0000000000000021: 'nœud mlx5_0'
0x000b 129 # unknown node and type
11 lids dumped
"""


def tables(text):
    return [(x.switch, x.guid, x.out_port.tolist()) for x in parse_dump_fts(text).tables]


@pytest.mark.parametrize(
    "text",
    [BRIEF, OPENSM, BRIEF.replace("\n", " \r\n"), f"$ dump_fts -n\n{BRIEF}$ ", OPENSM + BRIEF],
    ids=["brief", "opensm", "crlf", "prompts", "twice"],
)
def test_a_table_is_indexed_by_address(text):
    assert HEADER.search(text)
    assert tables(text) == [("leaf01", 0x10, [255, 0, 17, *[255] * 8, 129])]


def test_switches_that_share_a_name_get_their_guids():
    names = [name for name, _, _ in tables(BRIEF + BRIEF.replace("0010 (", "0020 ("))]
    assert names == ["leaf01-0000000000000010", "leaf01-0000000000000020"]


def test_a_switch_that_has_no_routes_yet():
    text = "Unicast lids [0x0-0x0] of switch Lid 0 guid 0x10 (a (b)):\n0 valid lids dumped \n"
    assert tables(text) == [("a (b)", 0x10, [255])]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BRIEF + BRIEF[:-25], "line 8: this table is cut short"),
        (BRIEF + BRIEF[:30], "line 8: a table's 'Unicast lids' line is damaged"),
        (BRIEF[20:] + BRIEF, "line 7: a table's 'Unicast lids' line is damaged"),
        (BRIEF.replace("017", "01x"), "line 5: expected an entry .* got '0x0002 01x'"),
        (BRIEF.replace("017", "317"), "line 5: expected an entry"),
        (BRIEF.replace("0x0002 017\n", ""), "3 entries were dumped, but 2 are here"),
        (OPENSM.replace("0x000b", "0x000c"), "line 1: .* out of order or out of range"),
        (
            f"SubnGet(LFT) failed on switch 'a' Node GUID 0x10 SMA\n{BRIEF}",
            "line 1: dump_fts could",
        ),
        ("Multicast mlids [0xc000-0xc3ff]\n0 valid mlids dumped\n", "not the output of dump_fts"),
    ],
)
def test_damage_is_named(text, message):
    with pytest.raises(ParseError, match=message):
        parse_dump_fts(text)


@given(at=st.integers(0, 450), length=st.sampled_from([0, 1, 5, 999]), junk=st.text(max_size=4))
def test_garbled_text_raises_nothing_but_a_parse_error(at, length, junk):
    text = BRIEF + OPENSM
    with suppress(ParseError):
        assert tables(text[:at] + junk + text[at + length :])
