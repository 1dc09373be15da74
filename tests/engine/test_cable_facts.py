"""What is known of modules and firmware, from the sources and from the cable list."""

from dataclasses import replace

import pytest

from fabwatch.engine.ingest.inventory import Inventory
from fabwatch.model.batch import Batch, Row, SourceInfo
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


def test_an_incident_has_the_cable_lists_facts():
    rig = listing(Rig(hosts=1, rails=1), LISTED).step()
    rig.down(LINK)
    (incident,) = rig.minutes(10).snapshot.incidents
    assert [each.module for each in incident.details] == [LISTED, LISTED]


def test_editing_the_cable_list_replaces_no_module():
    rig = listing(Rig(hosts=1, rails=1), LISTED).step()
    listing(rig, Module("Bolt", "B2", "S2")).step().restart()
    assert known(rig, LINK)[0].serial == "S2"
    assert rig.log == []


def firmware_changes(rig):
    entries = (x for x in rig.log if x.type == "firmware_changed")
    return [(x.before, x.after["firmware"], sorted(map(str, x.ports))) for x in entries]


def test_a_switchs_new_firmware_is_one_entry_however_its_ports_report_it():
    rig = Rig(hosts=2, rails=1).step()
    first, *others = names = sorted(rig.ports_of("l0"))
    rig.details = dict.fromkeys(names, Details(firmware="31.1.1"))
    rig.step().details[first] = Details(firmware="31.2.0")
    rig.step().restart()
    rig.details |= dict.fromkeys(others, Details(firmware="31.2.0"))
    assert firmware_changes(rig.step()) == [
        ({"of": "switch", "firmware": "31.1.1"}, "31.2.0", names)
    ]
    assert rig.log[-1].text == "The firmware of switch l0 changed from 31.1.1 to 31.2.0."
    rig.details = dict.fromkeys(names, Details(firmware="31.1.1"))
    assert [x[1] for x in firmware_changes(rig.step())] == ["31.2.0", "31.1.1"]


def test_an_adapter_and_a_cable_each_have_their_own_entry():
    rig = Rig(hosts=1, rails=2)
    for own, cable in (("28.1.1", "4.1"), ("28.2.1", "4.2")):
        module = Module(serial="S1", firmware=cable)
        rig.details = {LINK: Details(module, firmware=own), FAR: Details(module)}
        rig.step()
    assert firmware_changes(rig) == [
        ({"of": "adapter", "firmware": "28.1.1"}, "28.2.1", [LINK]),
        ({"of": "module", "firmware": "4.1"}, "4.2", [LINK, FAR]),
    ]


def test_a_new_module_is_no_change_of_firmware_and_inherits_nothing():
    rig = Rig(hosts=1, rails=1)
    rig.details[LINK] = Details(Module("Acme", serial="S1", firmware="4.1", length_m=3))
    rig.step().details[LINK] = Details(new := Module(serial="S2", firmware="4.2"))
    assert known(rig, LINK)[0] == new
    assert [x.type for x in rig.log] == ["module_replaced"]


def reported(*reports):
    """What is known after each source's report of one port, and the changes of firmware."""
    inventory, changes = Inventory(), []
    for source, details in reports:
        batch = Batch.from_rows(SourceInfo(source), 0, [Row(port(LINK), details=details)])
        assert inventory.update([(batch, slice(0, 1))]) == {}
        changes += [(x.before, x.after) for x in inventory.reflashes]
    return inventory.details[0], changes


def test_two_sources_add_up_and_their_spellings_are_no_change():
    one = Details(
        Module("Acme", serial="S1", firmware="46.140", made="2025-03"), firmware="28.1.0100"
    )
    other = Details(
        Module(serial="s1", firmware="46.140.2", length_m=3), firmware="28.1.100 (MT_8)"
    )
    details, changes = reported(("a", one), ("b", other), ("c", one), ("d", Details(gpu="gpu0")))
    assert details.module == Module("Acme", None, "S1", None, "46.140.2", 3, "2025-03")
    assert (details.firmware, changes) == ("28.1.0100", [])


def test_a_slow_source_does_not_undo_an_upgrade():
    old, new = Details(firmware="28.1.1"), Details(firmware="28.2.1")
    reports = ("slow", old), ("fast", old), ("fast", new), ("slow", old), ("slow", new)
    assert reported(*reports) == (new, [("28.1.1", "28.2.1")])
