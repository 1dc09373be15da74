"""The scenario behind the stored fixtures. Never write them again: users' folders are like them.

`b408a0f` is from that release. `format-1` is a little older, so its records have fewer fields.
"""

from dataclasses import replace
from pathlib import Path

from fabwatch.model.job import Outcome
from fabwatch.model.topology import Details, Module
from tests.support.rig import START, Rig, job

FOLDER = Path(__file__).with_name("format-1")
FLAPPING = "h3:mlx5_1"
_STEPS = 31


def _rig():
    jobs = job("long", ("h1", "h2"), start=START), job("short", ("h3", "h4"), start=START)
    rig = Rig(rails=2, interval=300, jobs=jobs)
    rig.set("l0:1", raw_ber=1e-10)
    rig.set("l0:2", rx_power_dbm=1.0)
    rig.details["l0:1"] = Details(Module("ACME", "X-400", "S1"))
    return rig


def _break(rig):
    rig.set("l0:1", raw_ber=1e-7)
    rig.set("l0:2", rx_power_dbm=-5.0)
    rig.bounce(FLAPPING, 2)
    rig.jobs = rig.jobs[0], replace(rig.jobs[1], end=START + 24.5 * 300, outcome=Outcome.FAILED)


def rig_at_the_end():
    rig = _rig()
    _break(rig)
    rig.now, rig.jobs = START + _STEPS * 300, rig.jobs[:1]
    return rig
