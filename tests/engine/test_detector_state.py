"""What detectors keep from step to step: state for suspects only, and findings that are reused."""

from tests.support.rig import HALF, Rig

PORT, OTHER = "l0:1", "l0:2"


def said(rig):
    return [(x.kind, x.severity, x.began_at, x.summary) for x in rig.snapshot.incidents]


def test_restarts_in_the_middle_of_windows_change_no_finding():
    def run(restarts):
        rig, found = Rig(hosts=2, rails=1, interval=20), []
        rig.rate(PORT, link_recoveries=0.1)
        rig.rate(OTHER, symbol_errors=1)
        for turn in range(30):
            found.append(said(rig.step()))
            if turn in restarts:
                rig.restart()
        return found

    plain = run(())
    assert {kind for kind, *_ in plain[-1]} == {"retraining", "link_errors"}
    assert run((4, 8, 16, 25)) == plain


def test_a_slow_link_is_worded_again_when_its_speed_changes():
    rig = Rig(hosts=2, rails=1).step(2)
    rig.set_link(PORT, **HALF)
    assert "200 of 400 Gb/s" in rig.step(5).incident.summary
    rig.set_link(PORT, speed_gbps=100, lanes=1)
    assert "100 of 400 Gb/s" in rig.step(2).incident.summary


def test_a_quiet_flap_s_penalty_fades_and_a_new_down_is_told():
    rig = Rig(hosts=2, rails=1).step(2)
    rig.bounce(PORT, 3)
    first, later = (rig.step(count).incident.lead.evidence for count in (3, 10))
    assert later["penalty"] < first["penalty"]
    assert later == {**first, "penalty": later["penalty"]}
    rig.down(PORT)
    assert "is down now" in rig.step(2).incident.summary
