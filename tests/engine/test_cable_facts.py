"""What is known of modules and firmware, from the sources and from the cable list."""

from dataclasses import replace

import pytest

from fabwatch.model.topology import Details, Module
from tests.support.rig import START, Rig, port

LINK, FAR = "h1:mlx5_0", "l0:1"
LISTED = Module("Acme", "A-1", "0042", length_m=3)


def listing(rig, module):
    first, *others = rig.plan.links
    rig.plan = replace(rig.plan, links=(first._replace(module=module, installed=START), *others))
    return rig


def known(rig, name):
    snapshot = rig.step().snapshot
    asked = snapshot.wiring.index_of(port(name)), snapshot.details
    return snapshot.wiring.details(*asked).module, snapshot.wiring.installed(*asked)


@pytest.mark.parametrize(
    ("own", "merged"),
    [
        (None, LISTED),
        (Module("ACME", serial="N/A"), LISTED._replace(vendor="ACME")),
        (Module(part="a1 rev B"), LISTED._replace(part="a1 rev B")),
        (Module(part="B2", serial="42"), LISTED._replace(part="B2", serial="42")),
    ],
)
def test_the_cable_list_adds_what_a_module_does_not_say(own, merged):
    rig = listing(Rig(hosts=1, rails=1), LISTED)
    rig.details[LINK] = Details(own)
    assert known(rig, LINK) == (merged, START)
    assert known(rig, FAR) == (LISTED, START)


@pytest.mark.parametrize("own", [Module(part="A-1", serial="43"), Module(part="B2")])
def test_the_cable_list_does_not_count_for_another_module(own):
    rig = listing(Rig(hosts=1, rails=1), LISTED)
    rig.details[LINK] = Details(own)
    assert known(rig, LINK) == (own, None)
    assert known(rig, FAR) == (None, None)


def test_the_cable_list_may_name_one_of_two_transceivers():
    rig = listing(Rig(hosts=1, rails=1), LISTED)
    rig.details = {LINK: Details(Module(serial="0042")), FAR: Details(Module(serial="7"))}
    assert known(rig, LINK) == (LISTED, START)
    assert known(rig, FAR) == (Module(serial="7"), START)


def test_editing_the_cable_list_replaces_no_module():
    rig = listing(Rig(hosts=1, rails=1), LISTED).step()
    listing(rig, Module("Bolt", "B2", "S2")).step().restart()
    assert known(rig, LINK)[0].serial == "S2"
    assert rig.log == []
