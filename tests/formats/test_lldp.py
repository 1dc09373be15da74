import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fabwatch.formats.ethernet.lldp import Neighbour, parse_lldp, recognise
from fabwatch.util.errors import ParseError

MAC = {"type": "mac", "value": "02:00:00:00:00:01"}
SWP1 = {"type": "ifname", "value": "swp1"}
LEAF = Neighbour("leaf01", "swp1", True)
JSON0 = {
    "name": "eth0",
    "chassis": [{"id": [MAC], "name": [{"value": "leaf01.example.org"}]}],
    "port": [{"id": [MAC], "descr": [{"value": "swp1"}]}],
}


def heard(system="leaf01.example.org", port=None, role="Bridge", via="LLDP"):
    chassis = {"id": MAC, "capability": {"type": role, "enabled": True}}
    named = {system: chassis} if system else chassis
    return {"via": via, "chassis": named, "port": port or {"id": SWP1}}


def parse(interface):
    return parse_lldp(json.dumps({"lldp": {"interface": interface}}))


@pytest.mark.parametrize(
    ("lldp", "expected"),
    [
        ({}, {}),
        ([{}], {}),
        ({"interface": {"eth0": heard()}}, {"eth0": LEAF}),
        ({"interface": {"eth0": heard("id")}}, {"eth0": LEAF._replace(node="id")}),
        ({"interface": {"eth0": heard(None)}}, {"eth0": LEAF._replace(node=MAC["value"])}),
        ({"interface": [{"a": heard()}, {"name": heard()}]}, {"a": LEAF, "name": LEAF}),
        ([{"interface": [JSON0]}], {"eth0": LEAF}),
    ],
)
def test_every_shape(lldp, expected):
    text = json.dumps({"lldp": lldp}, indent=2)
    assert recognise(text)
    assert parse_lldp(text) == expected


@pytest.mark.parametrize(
    ("kind", "value", "description", "name"),
    [
        ("ifname", "Ethernet1/1", "gpu01", "Ethernet1/1"),
        ("local", "Eth1/1", "gpu01", "Eth1/1"),
        ("local", "535", "et-0/0/15", "et-0/0/15"),
        ("local", "535", "to the GPU hosts", "535"),
        ("mac", MAC["value"], "uplink", MAC["value"]),
    ],
)
def test_a_port_is_named_as_its_switch_names_it(kind, value, description, name):
    port = {"id": {"type": kind, "value": value}, "descr": description}
    assert parse({"eth0": heard(port=port)})["eth0"].port == name


def test_of_several_neighbours_the_switch_is_taken_and_none_is_guessed():
    others = [{"eth0": heard("guest", role="Station")}, {"eth0": heard("leaf01(X1)", via="CDPv2")}]
    assert parse([*others, {"eth0": heard()}]) == {"eth0": LEAF}
    assert parse([{"eth0": heard()}, {"eth0": heard("leaf02")}]) == {}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"lldp":\n{', "line 2: broken or cut-off JSON"),
        ("[]", "not the output of lldpctl"),
        ('{"lldp": {"interface": 3}}', "interface: expected an object"),
        ('{"lldp": {"interface": {"eth0": {"chassis": {}}}}}', "on eth0 has no"),
    ],
)
def test_damage_is_named(text, message):
    with pytest.raises(ParseError, match=message):
        parse_lldp(text)


KEYS = st.sampled_from(["chassis", "port", "id", "name", "value", "type", "capability", "via"])
SHAPES = st.recursive(
    st.none() | st.integers() | st.text(max_size=2),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=8,
)


@given(key=KEYS, junk=SHAPES)
def test_any_shape_raises_nothing_but_a_parse_error(key, junk):
    for interface in (junk, {"eth0": heard() | {key: junk}}, JSON0 | {key: junk}):
        with suppress(ParseError):
            assert all(each.node and each.port for each in parse(interface).values())


@pytest.mark.parametrize(
    ("name", "interface", "far"),
    [
        ("33-neighbours", "eth0", ("switch218ad08", "ge-0/0/17")),
        ("33-neighbours", "Ethernet100", ("switch13", "Ethernet26")),
        ("one-neighbour", "eth0", ("switchad11", "ge-0/0/15.0")),
        ("nameless-chassis", "Ethernet0", ("00:11:22:33:44:55", "Ethernet1")),
        ("empty", "eth0", None),
    ],
)
def test_real_output(samples, name, interface, far):
    text = (samples / f"ethernet/lldpctl-{name}.json").read_text()
    assert recognise(text)
    assert parse_lldp(text).get(interface) == (far and Neighbour(*far, True))
