from fabwatch.model.snapshot import Inputs
from fabwatch.offline.analysis import run_analysis
from tests.support.rig import START, Rig


def test_no_onset_is_put_before_the_first_sample():
    rig = Rig(interval=3600, optics={"samples": 1, "hold": 0})
    rig.set("l0:1", temperature_celsius=95)
    (incident,) = run_analysis(rig.rules, rig.engine, [(START, [rig.batch()])], Inputs()).incidents
    assert incident.kind == "optics"
    assert incident.began_at == START
