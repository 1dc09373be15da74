"""An acknowledgement waits for no step, and neither a step nor a crash undoes or repeats it."""

import asyncio
import threading
from contextlib import asynccontextmanager
from unittest.mock import patch

import pytest

from fabwatch.engine.engine import Engine
from fabwatch.model.controls import Command, Remark
from tests.support.alerts import ROUTING_KEY
from tests.support.monitoring import Driven, monitoring, until
from tests.support.processes import PATIENCE
from tests.support.receivers import PagerDutyServer
from tests.support.rig import HALF, Rig, job

LINK = "l0:1"


async def flap(monitor):
    await monitor.steps()
    monitor.rig.bounce(LINK, 2)
    await monitor.steps(2)


async def ack(monitor, by="ana"):
    async with asyncio.timeout(PATIENCE):
        await monitor.command(Command("ack", 1, Remark(monitor.rig.now, by, "On my way")))


@asynccontextmanager
async def in_a_step(monitor, work=None):
    """Hold the engine in a step, after it has taken its inputs."""
    began, finish, step = threading.Event(), threading.Event(), Engine.step

    def held(*arguments):
        began.set()
        finish.wait()
        return step(*arguments)

    with patch.object(Engine, "step", held):
        stepping = asyncio.create_task(work or monitor.steps())
        try:
            await until(began.is_set)
            yield
        finally:
            finish.set()
            await stepping


def acknowledger(monitor):
    """Return who has acknowledged the incident. The snapshot and the store must agree."""
    (shown,) = (x for x in (*monitor.snapshot.incidents, *monitor.snapshot.resolved) if x.id == 1)
    assert monitor.records.incident(1)["acknowledged"] == shown.to_json()["acknowledged"]
    return shown.acknowledged and shown.acknowledged.by


def logged(monitor):
    return [x.by for x in monitor.records.timeline(1) if x.type == "acknowledged"]


async def test_it_is_stored_shown_and_sent_while_a_step_is_under_way(tmp_path):
    with PagerDutyServer() as pager:
        duty = {"type": "pagerduty", "url": pager.url, "routing_key": ROUTING_KEY}
        async with monitoring(Rig(), tmp_path, duty) as monitor:
            await flap(monitor)
            monitor.rig.now += 600  # So that the step rewrites every incident's row.
            monitor.rig.bounce(LINK)
            await ack(monitor)
            async with in_a_step(monitor):
                await ack(monitor, "bo")
                assert acknowledger(monitor) == "bo"
                await monitor.delivered()
                assert pager.bodies[-1]["event_action"] == "acknowledge"
            for _ in range(3):
                assert acknowledger(monitor) == "bo"
                await monitor.steps()
            await monitor.delivered()
            assert logged(monitor) == ["ana", "bo"]
    assert [x["event_action"] for x in pager.bodies] == ["trigger", "acknowledge"]


async def test_it_ends_if_that_step_escalates_the_incident(tmp_path):
    async with monitoring(Rig(jobs=(job(),)), tmp_path) as monitor:
        await flap(monitor)
        monitor.rig.set_link(LINK, **HALF)
        for _ in range(5):
            if monitor.snapshot.incidents[0].severity == "warning":
                async with in_a_step(monitor):
                    await ack(monitor)
        assert logged(monitor)
        for _ in range(2):
            assert acknowledger(monitor) is None
            await monitor.steps()


async def test_it_stays_if_that_step_resolves_the_incident(tmp_path):
    async with monitoring(Rig(), tmp_path) as monitor:
        await flap(monitor)
        async with in_a_step(
            monitor, monitor.command(Command("repaired", 1, Remark(monitor.now())))
        ):
            await ack(monitor)
        for _ in range(2):
            assert not monitor.snapshot.incidents
            assert acknowledger(monitor) == "ana"
            await monitor.steps()
        assert logged(monitor) == ["ana"]


@pytest.mark.parametrize("fault", ["crash", "reload", "rollback"])
async def test_it_outlives_a_fault_before_the_next_step(tmp_path, fault):
    monitor = Driven(Rig(), tmp_path)
    await flap(monitor)
    await ack(monitor)
    if fault == "crash":
        monitor.crash()
        monitor = Driven(monitor.rig, tmp_path)
    elif fault == "reload":
        await monitor.reconfigure(monitor.config, monitor._stepper.sources)
    else:
        with patch.object(monitor._stepper._engine, "step", side_effect=ZeroDivisionError):
            await monitor.steps()
    await monitor.steps(2)
    assert acknowledger(monitor) == "ana"
    assert logged(monitor) == ["ana"]
    await monitor.close()
