"""A few hours in which much changes, through the daemon's own engine and store."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

from fabwatch.model.actions import Action, ActionState, ActionVerb
from fabwatch.model.controls import Command, Remark
from fabwatch.model.job import Outcome
from fabwatch.model.topology import Details, Module
from fabwatch.util.units import HOUR
from fabwatch.web.controls import new_silence
from fabwatch.web.requests import SilenceBody
from tests.support.monitoring import Driven
from tests.support.rig import HALF, START, Rig, job, port
from tests.support.stage import Stage

LINK, DEAD, COMMENT = "h1:mlx5_0", "h4:mlx5_1", "<img src=x> BIOS"


def plug(rig, name, serial):
    rig.details[name] = Details(Module("Acme", f"P-{serial}", serial))


async def _live(folder):
    jobs = job("long", ("h1", "h2"), start=START, user="team-a"), job("short", start=START)
    rig = Rig(rails=2, interval=300, jobs=jobs)
    racked = (x._replace(rack="R1") if x.name in ("h1", "h3") else x for x in rig.plan.nodes)
    rig.plan = replace(rig.plan, nodes=tuple(racked))
    rig.set_link(DEAD, up=0)
    plug(rig, LINK, "S1")
    rig.details["l0:1"] = Details(firmware="1.0")
    monitor = Driven(rig, folder)
    await monitor.steps(3)

    async def silence(**asked):
        body = SilenceBody(by="day-shift", comment=COMMENT, **{"duration": HOUR, **asked})
        return (await monitor.add_silence(new_silence(monitor.snapshot, body, rig.now))).id

    window = await silence(nodes=("h[2-3]",), maintenance=True)
    await monitor.end_silence(await silence(nodes=("h1",), maintenance=True, starts_at="30m"))
    await silence(nodes=("h1",), maintenance=True, starts_at="20d")
    await silence(nodes=("h2",))
    await monitor.steps(2)
    ending = asyncio.create_task(monitor.end_silence(window, "night-shift"))
    await asyncio.sleep(0)
    while not ending.done():  # It waits for a sweep.
        await monitor.steps()
    await monitor.close()
    rig.now += 5 * HOUR
    monitor = Driven(rig, folder)
    rig.jobs = jobs[0], replace(jobs[1], end=rig.now, outcome=Outcome.COMPLETED)
    plug(rig, LINK, "S2")
    await monitor.steps(2)
    rig.details["l0:1"] = Details(firmware="2.0")
    await monitor.steps(2)
    for verb, target, state, ports in (
        ("isolate", "l1:51", "refused", (port("l1:51"), port("s1:2"))),
        ("drain", "h3", "done", ()),
    ):
        action = Action(0, ActionVerb(verb), target, ActionState(state), rig.now, "night-shift")
        monitor.records.actions.put(monitor.records.actions.numbered(replace(action, ports=ports)))
    rig.set_link(LINK, **HALF)
    await monitor.steps(4)
    slow = next(x.id for x in monitor.snapshot.incidents if x.kind == "degraded")
    await monitor.command(Command("ack", slow, Remark(rig.now, "day-shift", "On my way")))
    await monitor.close()
    return monitor.snapshot, slow


@contextmanager
def changing(folder, locked=False):
    """Yield a stage, whose `slow` is the number of the incident on `LINK`."""
    with ThreadPoolExecutor() as pool:  # Playwright has an event loop in this thread.
        snapshot, slow = pool.submit(asyncio.run, _live(folder)).result()
    with Stage(folder, snapshot, locked) as stage:
        stage.slow = slow
        yield stage
