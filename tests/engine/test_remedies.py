"""A remedy is a verb and a target, and an action is the sentence made from a finding's remedies."""

import json
from dataclasses import replace

import pytest

from fabwatch.model.finding import Finding
from fabwatch.model.remedy import Remedy, Stops, Target, Verb, action_text, stopped_by
from fabwatch.model.state_codec import decode, encode
from tests.support.rig import HALF, Rig, job, port

LINK = "h1:mlx5_0"
ABORTS = "Drain h1 first; job 1002 would abort."
RESEAT = "Reseat the cable at h1:mlx5_0 and l0:1; replace it if it stays slow."


def slow_rig():
    rig = Rig(jobs=(job("1002", nodes=("h1", "h2")),)).step()
    rig.set_link(LINK, **HALF)
    return rig.step(3)


def in_format_1(**texts):
    """Return a stored finding whose action is these texts, with a copy of it as its member."""
    stored = json.loads(encode(Finding, slow_rig().incident.lead))
    for name in ("remedies", "caution", "is_back_up", "failed_repairs"):
        del stored[name]
    stored |= texts
    return decode(Finding, json.dumps(stored | {"members": [stored]}))


@pytest.mark.parametrize("verb", Verb)
def test_every_verb_makes_a_whole_sentence(verb):
    target = Target("port", LINK, port=port(LINK), cable="the cable")
    text = action_text((Remedy(verb, target, "Details."),))
    assert text[0].isupper()
    assert text.endswith(".")


def test_a_slow_links_action_is_the_caution_and_then_its_remedies_in_order():
    lead = slow_rig().incident.lead
    assert [each.to_json() for each in lead.remedies] == [
        {"verb": verb, "target": {"type": "port", "name": LINK}}
        for verb in ("reseat_cable", "replace_cable")
    ]
    assert lead.action == (
        f"{ABORTS} Reseat the cable at h1:mlx5_0 and l0:1. If the fault stays, replace the cable."
    )


def test_remedies_survive_a_restart():
    rig = slow_rig()
    before = rig.incident.lead.remedies
    rig.set_link(LINK, lanes=4, speed_gbps=400)
    assert rig.step().restart().step().incident.lead.remedies == before


def test_a_name_is_neither_a_verb_nor_a_template():
    remedies = [Remedy(Verb.CHECK_POWER, Target("node", "reboot-{place}"))]
    assert stopped_by(remedies) is Stops.NOTHING
    assert action_text(tuple(remedies)) == "Check the power and the log of reboot-{place}."


def test_a_link_that_is_up_again_has_no_current_remedies():
    rig = Rig().step()
    rig.down(LINK)
    assert rig.minutes(7).incident.lead.current_remedies
    rig.up(LINK)
    assert rig.step().incident.lead.current_remedies == ()


@pytest.mark.parametrize(
    "texts",
    [
        {"action": RESEAT},
        {"action": "None yet.", "bare_action": ""},
        {"action": f"{ABORTS} {RESEAT}", "bare_action": RESEAT},
        {"action": f"{ABORTS} {RESEAT} Then enable l0:1 again.", "bare_action": RESEAT},
        {"action": "None, while it stays up.", "bare_action": RESEAT},
    ],
)
def test_a_finding_of_format_1_keeps_its_text(texts):
    finding = in_format_1(**texts)
    assert finding.action == texts["action"]
    assert finding.members[0].action == texts["action"]
    assert decode(Finding, encode(Finding, finding)).action == texts["action"]


def test_a_finding_of_format_1_gets_a_new_caution_in_place_of_its_old_one():
    old = in_format_1(action=f"Drain h1 first; job 7 would abort. {RESEAT}", bare_action=RESEAT)
    rig = slow_rig()
    rig.set_link(LINK, lanes=4, speed_gbps=400)
    rig.step().engine._track._tracker.revise(lambda _: [replace(old, members=())])
    assert rig.step().incident.lead.action == f"{ABORTS} {RESEAT}"
