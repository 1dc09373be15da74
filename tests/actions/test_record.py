"""The record and the device agree, whatever fails and when."""

import asyncio
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from fabwatch.config.schema import Config
from fabwatch.formats.settings_file import validate
from fabwatch.util.errors import InputError
from tests.support.rig import Rig

TRUNK = "s1:1"


def stored(site):
    query = "SELECT json_extract(record, '$.verb'), json_extract(record, '$.state') FROM actions"
    with closing(sqlite3.connect(site.folder / "fabwatch.db")) as connection:
        return connection.execute(query).fetchall()


async def crash_in(site, verb, lands):
    """End the daemon in a write, as SIGKILL would."""
    began = asyncio.Event()

    async def hang(action, snapshot):
        if lands:
            site.device.set(TRUNK, verb == "isolate")
        began.set()
        await asyncio.Event().wait()

    site.device.apply = site.device.undo = hang
    request = asyncio.create_task(site.ask(verb, TRUNK))
    await began.wait()
    request.cancel()
    del site.device.apply, site.device.undo
    assert stored(site)[-1] == (verb, "pending")
    await site.stop()
    site.start()


async def test_nothing_is_done_if_the_intent_cannot_be_stored(start):
    site = await start()
    database = site.folder / "fabwatch.db"
    database.rename(site.folder / "away")
    outcome = await site.ask("isolate", TRUNK)
    assert "nothing was done" in outcome.error
    assert not site.device.writes
    (site.folder / "away").rename(database)
    await site.step()
    assert stored(site) == [("isolate", "failed")]


@pytest.mark.parametrize("lands", ["before", "after", "never"])
@pytest.mark.parametrize("verb", ["isolate", "restore"])
async def test_a_crash_in_a_write_is_settled_by_the_device(start, verb, lands):
    site = await start()
    if verb == "restore":
        await site.ask("isolate", TRUNK)
    await crash_in(site, verb, lands == "before")
    await site.step()
    assert site.record[-1].state == ("done" if lands == "before" else "failed")
    if lands == "after":  # The command has outlived its daemon.
        site.device.set(TRUNK, verb == "isolate")
    await site.step(5)
    assert stored(site)[-1] == (verb, "failed" if lands == "never" else "done")
    assert {x.target for x in site.record if x.in_effect} == site.device.out
    assert not any(x.is_unsettled for x in site.record)


async def test_a_failed_write_does_not_adopt_what_someone_does_much_later(start):
    site = await start()
    site.device.obeys = False
    assert (await site.ask("isolate", TRUNK)).error == "the device refused"
    assert "last path" in (await site.ask("isolate", "l0:52", dry_run=True)).error  # It may land.
    await site.step(5)
    assert (await site.ask("isolate", "l0:52", dry_run=True)).error is None
    site.device.set(TRUNK, True)
    await site.step(5)
    assert site.states == [("isolate", TRUNK, "failed")]


async def test_a_write_that_cannot_be_read_back_counts_as_out_of_service(start):
    site = await start(disables=False)

    def fall_silent():
        site.device.answers = False
        raise OSError("the connection broke")

    site.device.after_write = fall_silent
    assert "cannot tell" in (await site.ask("isolate", TRUNK)).error
    assert site.record[0].in_effect
    refusals = (await site.ask("isolate", "l0:52")).assessment.refusals()
    assert "hosts" in [x.guard for x in refusals]
    site.device.answers = True
    site.monitor.failures.pop_recent()
    await site.step()
    assert site.record[0].state == "done"


async def test_two_requests_at_once_cannot_take_both_uplinks(start):
    site = await start()
    outcomes = await asyncio.gather(site.ask("isolate", "l0:51"), site.ask("isolate", "l0:52"))
    assert sorted(x.action.state for x in outcomes) == ["done", "refused"]
    assert len(site.device.out) == 1


async def test_an_isolated_links_incident_survives_a_restart(start):
    site = await start(Rig(jobs=(), interval=900), disables=False)
    await site.flap(TRUNK)
    await site.ask("isolate", TRUNK)
    await site.stop()
    site.start()
    await site.step(28)
    assert site.incident.mitigated
    assert (await site.ask("restore", "l0:51")).error is None
    assert not site.incident.mitigated


async def test_an_action_whose_actuator_is_gone_says_so_and_can_be_forgotten(start):
    site = await start()
    await site.flap(TRUNK)
    number = (await site.ask("isolate", TRUNK)).action.id
    with pytest.raises(InputError, match="answers, so restore it"):
        await site.actions.forget(number, "ana")
    await site.actions.reconfigure(site.config, {"renamed": site.device})
    site.device.set(TRUNK, False)
    await site.flap(TRUNK)
    assert not site.incident.mitigated
    assert "cannot be checked" in (await site.ask("isolate", TRUNK)).error
    await site.actions.forget(number, "ana")
    assert site.log[-1] == ("ana", "isolate", "ended")
    assert site.device.writes == [(TRUNK, True)]
    assert (await site.ask("isolate", TRUNK)).error is None


def test_two_actuators_of_one_type_need_names():
    one = {"type": "ufm", "url": "http://127.0.0.1:9"}
    with pytest.raises(InputError, match=r"actuator\[2\]: .* `name`"):
        validate(Config, {"actuator": [one, one]}, Path()).actuators([])


async def test_its_own_isolations_are_no_flaps_after_a_crash(start):
    site = await start()
    await site.stop()
    checkpoint = (site.folder / "engine.npz").read_bytes()
    site.start()
    await site.step()
    for verb in ("isolate", "restore") * 2:
        site.rig.now += 1
        assert (await site.ask(verb, TRUNK)).error is None
    await site.stop()
    (site.folder / "engine.npz").write_bytes(checkpoint)
    site.start()
    await site.step(3)
    assert not site.snapshot.incidents
