"""The story behind the stored fixture of format 1. Running this wrote it, and must not again."""

import asyncio
from dataclasses import replace
from pathlib import Path

from fabwatch.model.controls import Command, Remark, Silence
from fabwatch.model.job import Outcome
from fabwatch.model.topology import Details, Module
from tests.support.monitoring import Driven
from tests.support.rig import HALF, START, Rig, job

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


async def _write(folder):
    rig = _rig()
    monitor = Driven(rig, folder, [{"type": "webhook", "url": "http://unsent.invalid"}])
    await monitor.dispatcher.start(monitor.config.receivers(), "east", "http://page.example")
    monitor.dispatcher.release = lambda: None
    await monitor.steps(24)
    await monitor.add_silence(Silence(0, rig.now, START + 86400, Remark(0), kinds=("optics",)))
    _break(rig)
    rig.set_link("l1:1", **HALF)
    await monitor.steps(_STEPS - 24)
    rig.set_link("l1:1", lanes=4, speed_gbps=400)
    numbers = {incident.kind: incident.id for incident in monitor.snapshot.incidents}
    for verb, kind in (("ack", "flap"), ("repaired", "degraded")):
        await monitor.command(Command(verb, numbers[kind], Remark(rig.now, "ana")))
    await monitor.close()


if __name__ == "__main__":
    FOLDER.mkdir()
    asyncio.run(_write(FOLDER))
