from contextlib import suppress
from textwrap import indent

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
    [
        BRIEF,
        OPENSM,
        BRIEF.replace("\n", " \r\n"),
        f"$ dump_fts -n\n{BRIEF}$ ",
        OPENSM + BRIEF,
        BRIEF.replace(" ", "\xa0"),
        indent(BRIEF, "    "),
    ],
    ids=["brief", "opensm", "crlf", "prompts", "twice", "no-break spaces", "indented"],
)
def test_a_table_is_indexed_by_address(text):
    assert HEADER.search(text.replace("\xa0", " "))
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
        (BRIEF[:-25], "line 1: the table of leaf01 is cut short"),
        (BRIEF.replace("017", "01x"), "line 5: expected an entry .* got '0x0002 01x'"),
        (BRIEF.replace("017", "317"), "line 5: expected an entry"),
        (OPENSM.replace("0x000b", "0x000c"), "line 1: .* repeated or out of range"),
        (
            f"SubnGet(LFT) failed on switch 'a' Node GUID 0x10 SMA\n{BRIEF}",
            "line 2: dump_fts could",
        ),
        ("Multicast mlids [0xc000-0xc3ff]\n0 valid mlids dumped\n", "not the output of dump_fts"),
    ],
)
def test_damage_is_named(text, message):
    with pytest.raises(ParseError, match=message):
        parse_dump_fts(text)


OTHER = BRIEF.replace("0010 (MF0;leaf01", "0020 (MF0;leaf02")


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        (BRIEF + OTHER[:-25], "the table of leaf02 is cut short"),
        (OTHER[:-25] + "\n" + BRIEF, "the table of leaf02 is cut short"),
        (BRIEF + OTHER.replace("[0x0-", "[0x2-"), "the table of leaf02 is cut short"),
        (BRIEF + OTHER[:30], "a table's 'Unicast lids' line is damaged"),
        (OTHER[20:] + BRIEF, "a table's 'Unicast lids' line is damaged"),
        (f"SubnGet(LFT) failed on switch 'a' Node GUID 0x20\n{BRIEF}{OTHER}", "dump_fts could not"),
    ],
)
def test_a_table_that_is_not_whole_is_left_out(text, warning):
    assert tables(text) == tables(BRIEF)
    assert [x[: len(warning)] for x in parse_dump_fts(text).warnings] == [warning]


@pytest.mark.parametrize("edit", ["", "# 0x0002 017\n"])
def test_an_edited_table_is_read_as_it_stands(edit):
    routes = parse_dump_fts(BRIEF.replace("0x0002 017\n", edit))
    assert routes.tables[0].out_port[:3].tolist() == [255, 0, 255]
    assert "leaf01 does not match its count" in routes.warnings[0]
    assert not parse_dump_fts(BRIEF).warnings


def test_each_subnet_has_its_own_owners():
    second = OPENSM.replace("00010", "00030").replace("nœud", "gpu2")
    same = OPENSM.replace("guid 0x0000000000000010 (", "guid 0x0000000000000020 (")
    one, again, other = (x.owners for x in parse_dump_fts(OPENSM + same + second).tables)
    assert one is again
    assert (other[1], other[2][:3]) == (None, ("gpu2", "mlx5_0", 0x21))


@pytest.mark.parametrize(("top", "omits"), [("0x40", True), ("0x41", False)])
def test_dump_fts_omits_a_highest_lid_that_starts_a_block(top, omits):
    assert parse_dump_fts(BRIEF.replace("-0xb]", f"-{top}]")).tables[0].omits_last is omits


def test_only_dump_fts_without_a_may_have_omitted_high_ports():
    low = BRIEF.replace("129", "127")
    others = BRIEF, low.replace("valid ", ""), low.replace("lid 0;", "lid 65535;"), OPENSM
    assert parse_dump_fts(low).tables[0].omits_high
    assert not any(parse_dump_fts(x).tables[0].omits_high for x in others)


def test_an_fdbs_file():
    head = "osm_ucast_mgr_dump_ucast_routes: Switch 0x{}\nLID    : Port : Hops : Optimal\n"
    body = "0x0001 : UNREACHABLE\n0x0002 : 017  : 01   : yes\n"
    text = head.format(10) + body + head.format(20) + body[:21]
    assert tables(text) == [("0x0000000000000010", 0x10, [255, 255, 17])]


@given(at=st.integers(0, 450), length=st.sampled_from([0, 1, 5, 999]), junk=st.text(max_size=4))
def test_garbled_text_raises_nothing_but_a_parse_error(at, length, junk):
    text = BRIEF + OPENSM
    with suppress(ParseError):
        assert tables(text[:at] + junk + text[at + length :])
