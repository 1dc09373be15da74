"""No key that an override accepts may do nothing, so watch the engine read each of them."""

import sys
from collections import defaultdict
from dataclasses import asdict, is_dataclass
from functools import reduce

import pytest

from fabwatch.model.rules.by_link import value_of
from fabwatch.model.rules.overrides import differs_by_link, leaves
from fabwatch.model.settings import Settings
from fabwatch.util.errors import ParseError
from tests.support.rig import HALF, Rig, job, rules

DEFAULTS = rules()
KEYS = {key: value for key, value in leaves(DEFAULTS) if key != ("override",)}
ACCEPTED = [key for key in KEYS if differs_by_link(key)]
# These judge a node, a subnet or all links at once, so they read the fabric's own rules.
FABRIC_WIDE = {"_shared_rise", "_has_risen_all_over", "_with_lasting_severity", "_flapping"}
FABRIC_WIDE |= {"_awaits_samples"}
# `audit` alone reads these, and tests/integration/test_overrides.py overrides them.
OF_AUDITS = [("audit", "under_traffic"), ("audit", "extra_downs")]


def nested(values):
    tree = {}
    for key, value in values.items():
        section = reduce(lambda parent, name: parent.setdefault(name, {}), key[:-1], tree)
        section[key[-1]] = asdict(value) if is_dataclass(value) else value
    return tree


def field(key):
    """Name a key by its class. One piece of code reads all counters, or all technologies."""
    return type(value_of(DEFAULTS, key[:-1])), key[-1]


def bad_day(**config):
    """Run a fabric in which some link has each kind of fault. Return what was found, by step."""
    hosts = tuple(f"h{number}" for number in range(1, 9))
    rig, found = Rig(hosts=8, interval=300, jobs=(job(nodes=hosts),), **config), []
    rig.load(0.4)
    for name in rig.peer:
        light = {"rx_power_dbm": 0, "tx_power_dbm": 0, "bias_ma": 7, "temperature_celsius": 45}
        rig.set(name, raw_ber=1e-9, active=1, **light)
        rig.rate(name, tx_packets=5e6, rx_packets=5e6, tx_discards=0, link_recoveries=0)
        rig.rate(name, rx_pause_frames=0, ecn_marks=0, fec_bin1=100, link_replays=0)
    for name in rig.ends("l1:8"):  # This link counts only bytes.
        rig.rates[name] = {"tx_bytes": 2e10, "rx_bytes": 1.8e10}
    rig.set("l3:8", osnr_db=30)
    rig.set("l3:7", **HALF)
    rig.step(15, lambda: found.append(rig.snapshot and rig.snapshot.incidents))

    rig.down("h1:mlx5_0")
    rig.set_link("h1:mlx5_1", active=0)
    rig.set_link("h2:mlx5_0", **HALF)
    rig.set("h2:mlx5_1", raw_ber=1e-4, temperature_celsius=60)
    rig.set("h3:mlx5_0", rx_power_dbm=-4)
    rig.set("h3:mlx5_1", raw_ber=1e-12)
    rig.rate("h4:mlx5_0", symbol_errors=6.4)
    rig.rate("h4:mlx5_1", fec_bin1=1e6, fec_bin2=9e5, fec_bin3=8e5, fec_bin9=5e5)
    rig.rate("l0:5", rx_packets=4.5e6)
    rig.rate("l1:5", tx_discards=50)
    rig.rate("l0:6", rx_pause_frames=40_000)
    rig.load(0, ["l0:6", "h7:mlx5_3", "l3:7", "l2:51", "s1:3"])
    rig.load(0.99, ["l1:7"])
    rig.rate("l1:7", ecn_marks=3e6)
    for turn in range(24):
        if turn % 3 == 0:
            rig.bounce("l3:52")
            rig.add("l2:1", link_recoveries=1)
            rig.add("l2:2", link_replays=3000)
        rig.rate("h8:mlx5_2", symbol_errors=0.0003 * 1.35**turn)
        found.append(rig.step().snapshot.incidents)
    return found[1:]


@pytest.fixture(scope="module")
def watched():
    """Give every link the defaults by an override, and note who reads which rules."""
    given = {key: KEYS[key] for key in ACCEPTED if KEYS[key] is not None}
    override = {"nodes": "*", **nested(given)}
    readers = {True: defaultdict(set), False: defaultdict(set)}

    def spy(section, name):
        code = sys._getframe(1).f_code
        if "/engine/" in code.co_filename:
            values = object.__getattribute__(section, "__dict__")
            caller = code.co_qualname.partition(".<locals>")[0].rpartition(".")[2]
            readers[id(values) in of_the_fabric][type(section), name].add(caller)
        return object.__getattribute__(section, name)

    config = rules(override=[override])
    of_the_fabric = {id(vars(value_of(config, key[:-1]))) for key in ACCEPTED}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tests.support.rig.rules", lambda: config)
        patch.setattr(Settings, "__getattribute__", spy)
        return bad_day(), readers[False], readers[True]


def test_the_engine_reads_every_accepted_key_from_the_link(watched):
    _, by_link, by_fabric = watched
    keys = [key for key in ACCEPTED if key not in OF_AUDITS]
    assert [key for key in keys if field(key) not in by_link] == []
    wrong = {key: by_fabric[field(key)] - FABRIC_WIDE for key in keys}
    assert {key: readers for key, readers in wrong.items() if readers} == {}


def test_an_override_that_repeats_the_defaults_finds_just_the_same(watched):
    def said(steps):
        return [[(x.severity, x.began_at, x.summary) for x in each] for each in steps]

    for overridden, plain in zip(said(watched[0]), said(bad_day()), strict=True):
        assert overridden == plain
    assert len({x.kind for each in watched[0] for x in each}) >= 10


@pytest.mark.parametrize("key", sorted({x[:2] for x in KEYS if x not in ACCEPTED}), ids=".".join)
def test_every_other_key_is_refused(key):
    with pytest.raises(ParseError, match=rf"override\[1\]\.{key[0]}.*cannot differ by link"):
        rules(override=[{"nodes": "*", **nested({key: 1})}])
