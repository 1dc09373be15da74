"""From a fault to its action, its repair and its undo."""

import asyncio
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest

from fabwatch.cli.controls import _repair_lines
from fabwatch.config.schema import Config
from fabwatch.engine.engine import Engine
from fabwatch.formats.settings_file import validate
from fabwatch.model.actions import Guard
from fabwatch.model.job import Outcome
from fabwatch.model.log_line import LineType, Origin
from fabwatch.model.routes import Dump
from fabwatch.model.topology import Details, Module
from fabwatch.util.errors import InputError, NotFoundError
from fabwatch.web.fitness import check
from tests.engine.test_log_lines import log
from tests.engine.test_routing import Fabric
from tests.support.acting import Site
from tests.support.receivers import Service
from tests.support.rig import Rig, job

TRUNK, ADAPTER = "s1:1", "l0:1"  # The switch's end of l0:51, and of h1:mlx5_0.
BOTH = ["isolate", "drain"]
ADAPTIVE = {"impact": {"routing": "adaptive"}}


def busy_rig(comm_share=0.05):
    """Two pods, so that the job crosses the spines. Half of a leaf's uplinks are enough for it."""
    return Rig(pods=2, jobs=(job(nodes=("h1", "h3"), comm_share=comm_share),))


@pytest.mark.parametrize("options", [{"actuator": False, "automatic": BOTH}, {}])
async def test_by_default_a_fault_is_only_proposed(start, options):
    site = await start(**options)
    await site.flap(TRUNK, steps=10)
    assert site.states == [("isolate", TRUNK, "proposed")]
    assert site.log == [("fabwatch", "isolate", "proposed")]
    assert not site.device.writes


async def test_a_proposal_is_shown_and_stored_without_an_extra_step(start):
    site = await start()
    with patch.object(Engine, "step", autospec=True, side_effect=Engine.step) as step:
        await site.flap(TRUNK, steps=10)
    assert step.call_count == 10
    assert [x.state for x in site.snapshot.actions] == ["proposed"]
    assert site.log == [("fabwatch", "isolate", "proposed")]


async def test_with_no_actuator_a_request_is_refused(start):
    site = await start(actuator=False)
    outcome = await site.ask("isolate", TRUNK)
    assert outcome.error == "the config has no [[actuator]] that can isolate"


async def test_a_proposal_is_withdrawn_when_its_fault_ends(start):
    site = await start(Rig(jobs=(), interval=600))
    await site.flap(TRUNK)
    await site.step(36)
    assert not site.snapshot.incidents
    assert site.states == [("isolate", TRUNK, "withdrawn")]


async def test_a_proposal_counts_what_it_would_have_saved(start):
    site = await start(busy_rig(), rules=ADAPTIVE)
    await site.flap(TRUNK, steps=10)
    (before,), lost_before = site.record, site.incident.impact.gpu_hours_lost.expected
    assert before.state == "proposed"
    await site.flap(TRUNK, steps=20)
    saved = site.record[0].would_have_saved.expected - before.would_have_saved.expected
    # Each of the 20 downs stalls 512 GPUs for one retry timeout, and the link can be spared.
    assert saved == pytest.approx(20 * 512 * 4.295 / 3600)
    assert saved == pytest.approx(site.incident.impact.gpu_hours_lost.expected - lost_before)


async def test_a_drain_would_have_saved_only_the_jobs_that_began_after_it(start):
    site = await start(Rig(jobs=(job(start=0),)))
    await site.flap(ADAPTER, steps=10)
    assert site.states == [("drain", "h1", "proposed")]
    assert site.record[0].would_have_saved.high == 0
    site.rig.jobs = (job(start=0, end=site.rig.now + 1), job("next", start=site.rig.now + 2))
    await site.flap(ADAPTER, steps=10)
    assert site.record[0].would_have_saved.expected > 0


@pytest.mark.parametrize("disables", [True, False], ids=["disabled", "still trained"])
async def test_an_approved_proposal_stops_the_loss_and_keeps_the_incident(start, disables):
    site = await start(busy_rig(), rules=ADAPTIVE, disables=disables)
    await site.flap(TRUNK, steps=10)
    assert site.incident.impact.gpus_lost.expected > 5
    outcome = await site.ask("isolate", "l0:51 ↔ s1:1", comment="at last")
    assert outcome.error is None
    assert outcome.assessment.cost_without.expected > outcome.assessment.cost_with.expected == 0
    assert site.states == [("isolate", TRUNK, "done")]
    assert site.log[-2:] == [("ana", "isolate", "pending"), ("ana", "isolate", "done")]
    assert site.incident.mitigated
    assert site.incident.impact.gpus_lost.expected == 0
    lost = site.incident.impact.gpu_hours_lost.expected
    await site.flap(TRUNK, steps=5)
    site.rig.interval = 3600
    await site.step(30)
    assert site.incident.summary.endswith("(isolated)")
    assert site.incident.impact.gpu_hours_lost.expected == pytest.approx(lost, rel=0.11)
    assert not site.snapshot.working_gbps[list(site.incident.lead.ports)].any()


async def test_the_bandwidth_that_an_isolation_takes_is_charged_to_its_incident(start):
    site = await start(Rig(hosts=8, pods=2, jobs=(job(nodes=[f"h{x}" for x in range(1, 9)]),)))
    await site.flap(TRUNK)
    outcome = await site.ask("isolate", TRUNK, force=True)
    assert outcome.action.forced == (Guard.COST,)
    await site.step(2)
    expected = outcome.assessment.cost_with.expected
    assert site.incident.impact.gpus_lost.expected == pytest.approx(expected) != 0


async def test_a_link_that_carries_traffic_is_not_taken_for_isolated(start):
    site = await start(disables=False)
    await site.flap(TRUNK)
    await site.ask("isolate", TRUNK)
    site.rig.load(0.3)
    await site.flap(TRUNK, steps=10)
    assert not site.incident.mitigated


async def test_an_isolated_link_is_not_said_to_have_cleared_or_to_be_back(start):
    site = await start(busy_rig(), rules=ADAPTIVE)
    await site.flap(TRUNK, steps=12)
    await site.ask("isolate", TRUNK)
    await site.step(3)
    (exposure,) = site.snapshot.jobs[0].exposures
    assert "(isolated at " in exposure.to_json()["summary"]
    await site.repaired()
    await site.step(10)
    incident = site.snapshot.resolved[0].to_json()
    first, *_, last = _repair_lines(incident)
    assert "not back in service" in first
    assert last.endswith("fabwatch restore l0:51")
    assert incident["repair"]["seconds_left"] == 3600
    await site.ask("restore", TRUNK)
    await site.step(3)
    assert site.snapshot.resolved[0].repair.isolated == ()


@pytest.mark.parametrize("disables", [True, False], ids=["disabled", "still trained"])
async def test_a_repaired_link_is_restored_and_tested(start, disables):
    site = await start(automatic=BOTH, disables=disables)
    await site.flap(TRUNK, steps=8)
    assert site.device.out == {TRUNK}
    await site.step(10)
    await site.repaired()
    await site.step(5)
    assert site.states == [("isolate", TRUNK, "done"), ("restore", TRUNK, "done")]
    assert not site.device.out
    site.rig.load(0.3)
    await site.step(65)
    assert not site.snapshot.incidents
    assert site.snapshot.resolved[0].repair.state == "held"


async def test_a_link_that_keeps_failing_its_test_stays_out(start):
    site = await start(automatic=BOTH, max_tries=2)
    for _ in range(3):
        await site.flap(TRUNK, steps=10)
        assert site.device.out == {TRUNK}
        await site.repaired()
        await site.step(8)
    assert [x[0] for x in site.states] == ["isolate", "restore"] * 3
    assert (site.record[-1].state, site.device.out) == ("proposed", {TRUNK})
    assert "max_tries" in site.record[-1].problem
    assert (await site.ask("restore", TRUNK)).error is None


@pytest.mark.parametrize("how", ["through fabwatch", "at the switch"])
async def test_a_link_that_a_person_put_back_is_left_to_people(start, how):
    site = await start(automatic=BOTH)
    await site.flap(TRUNK, steps=8)
    if how == "through fabwatch":
        await site.ask("restore", TRUNK)
    else:
        site.device.set(TRUNK, False)
    await site.flap(TRUNK, steps=20)
    assert not site.device.out
    assert not any(x.in_effect for x in site.record)
    assert site.states[-1] == ("isolate", TRUNK, "proposed")
    assert "has put it back" in site.record[-1].problem


async def test_a_hosts_link_waits_for_its_job_and_the_host_for_its_link(start):
    site = await start(Rig(jobs=(job(),)), automatic=BOTH)
    await site.flap(ADAPTER, steps=20)
    assert site.states == [("drain", "h1", "done"), ("isolate", ADAPTER, "blocked")]
    assert [x.verb for x in site.incident.commands] == ["drain"]
    site.rig.jobs = ()
    await site.flap(ADAPTER, steps=2)
    assert site.device.out == {"h1", ADAPTER}
    assert "restore it first" in (await site.ask("undrain", "h1")).error
    await site.repaired()
    await site.step(10)
    assert site.device.out == {"h1"}
    await site.step(10)
    assert site.device.writes == [("h1", True), (ADAPTER, True), (ADAPTER, False), ("h1", False)]


async def test_a_link_is_not_isolated_under_someone_elses_drain(start):
    site = await start(automatic=BOTH)
    site.device.theirs.add("h1")
    await site.flap(ADAPTER, steps=10)
    assert not site.device.writes
    assert site.states == [("isolate", ADAPTER, "proposed")]


async def test_only_the_listed_verbs_are_automatic(start):
    site = await start(automatic=["drain"])
    await site.flap(TRUNK, ADAPTER, steps=10)
    assert site.device.out == {"h1"}


async def test_what_a_person_took_out_for_no_fault_stays_out(start):
    site = await start(automatic=BOTH)
    await site.ask("drain", "h2")
    await site.ask("isolate", TRUNK)
    await site.step(30)
    assert site.device.out == {"h2", TRUNK}
    assert len(site.record) == 2
    assert not site.snapshot.incidents


async def test_asking_twice_writes_once_and_a_dry_run_never(start):
    site = await start()
    assert (await site.ask("isolate", TRUNK, dry_run=True)).error is None
    assert not site.record
    first, second = await site.ask("isolate", TRUNK), await site.ask("isolate", "l0:51")
    assert (second.error, second.action) == (None, first.action)
    assert site.device.writes == [(TRUNK, True)]


async def test_it_undoes_only_its_own_work(start):
    site = await start()
    site.device.set(TRUNK, True)
    assert "undoes only its own work" in (await site.ask("restore", TRUNK, force=True)).error
    await site.ask("drain", "h1")
    site.device.theirs.add("h1")
    assert "undoes only its own work" in (await site.ask("undrain", "h1")).error
    assert site.device.writes == [("h1", True)]
    assert (None, "drain", "ended") in site.log


@pytest.mark.parametrize(
    ("verb", "target", "error"),
    [
        ("isolate", "l9:1", NotFoundError),
        ("isolate", "l0", InputError),
        ("drain", "l0", InputError),
    ],
)
async def test_a_bad_target_is_bad_input(start, verb, target, error):
    site = await start()
    with pytest.raises(error):
        await site.ask(verb, target)


async def test_a_fault_that_only_a_log_shows_is_left_to_a_person(start):
    site = await start(automatic=BOTH)
    log(site.rig, LineType.FIRMWARE_HUNG, "h1", 1.0, Origin.KERNEL, "0000:41:00.0")
    await site.step(8)
    assert site.states == [("drain", "h1", "proposed")]
    assert "only a log shows" in site.record[0].problem


@pytest.mark.parametrize("reroutes", [True, False])
async def test_an_isolation_that_is_not_routed_round_is_rolled_back(start, reroutes):
    site = await start(Fabric(jobs=()), automatic=BOTH, max_tries=0)
    rig = site.rig
    await site.flap(TRUNK, steps=8)
    assert site.device.out == {TRUNK}
    rig.route(spine=2 if reroutes else None)
    routes = rig.routes()
    for count in range(6):
        rig.dump = Dump(routes, dict.fromkeys(rig.tables, rig.now), rig.now, count > 0)
        await site.step(3)
    assert site.device.out == ({TRUNK} if reroutes else set())
    assert ("not routed round" in (site.snapshot.breaker.reason or "")) != reroutes


async def test_receivers_are_told_what_was_done_and_how_to_undo_it(start):
    site = await start(automatic=BOTH)
    with Service() as everything, Service() as others:
        notify = [{"type": "webhook", "url": x.url} for x in (everything, others)]
        notify[1]["nodes"] = ["h*"]
        receivers = validate(Config, {"notify": notify}, Path()).receivers()
        await site.monitor.dispatcher.start(receivers, "lab", "http://page")
        await site.flap(TRUNK, steps=8)
        await site.monitor.dispatcher.emptied()
    (told,) = [x for x in everything.bodies if x["action"]]
    lines = told["text"].splitlines()
    assert lines[0] == "fabwatch isolated s1:1 ↔ l0:51"
    assert lines[-1] == "Undo: fabwatch restore s1:1"
    assert (told["action"]["state"], told["incident"]["id"]) == ("done", site.incident.id)
    assert not others.bodies


@pytest.mark.parametrize("how", ["disabled", "still trained", "by hand"])
async def test_taking_a_link_out_does_not_excuse_its_flaps(start, how):
    site = await start(Rig(jobs=(), interval=5), disables=how != "still trained")
    await site.flap(TRUNK, steps=8)
    if how == "by hand":
        site.device.set(TRUNK, True)
    else:
        await site.ask("isolate", TRUNK)
    await site.step(20)
    bounces = site.monitor.records.link_events(0, site.rig.now)
    assert [x["explained"] for x in bounces] == [False] * 8 + [True] * (how != "still trained")


async def test_a_cable_that_was_moved_off_an_isolated_port_is_another_link(start):
    site = await start(automatic=BOTH, min_uplinks=0)
    await site.flap(TRUNK, steps=8)
    rig = site.rig
    del rig.peer[TRUNK]
    rig.plan = replace(rig.plan, links=tuple(x for x in rig.plan.links if str(x.b) != TRUNK))
    rig.cable("l0:51", "s1:9")
    await site.step(5)
    await site.flap("s1:9", steps=8)
    assert site.device.out == {TRUNK, "s1:9"}
    assert (await site.ask("restore", TRUNK)).error is None
    assert site.device.out == {"s1:9"}


async def test_a_host_whose_link_is_isolated_and_still_trained_is_not_fit(start):
    site = await start(disables=False)
    await site.ask("drain", "h1")
    await site.step(2)
    await site.ask("isolate", ADAPTER)
    (host,) = check(site.snapshot, ["h1"])["hosts"]
    assert (host["status"], host["aborts_jobs"]) == ("warning", True)


async def test_an_isolated_link_is_no_imbalance(start):
    site = await start(disables=False)
    await site.ask("isolate", TRUNK)
    site.rig.load(0.6, set(site.rig.peer) - set(site.rig.ends(TRUNK)))
    await site.step(40)
    assert not site.snapshot.incidents


async def test_an_isolated_link_is_not_charged_for_its_switchs_outage(start):
    site = await start(busy_rig(), rules=ADAPTIVE)
    await site.flap(TRUNK, steps=10)
    await site.ask("isolate", TRUNK)
    before = site.incident
    site.rig.power_off("l0")
    await site.step(10)
    (after,) = [x for x in site.snapshot.incidents if x.id == before.id]
    assert after.impact.gpu_hours_lost == before.impact.gpu_hours_lost
    assert after.severity == before.severity


async def test_a_host_waits_for_all_its_links_before_it_is_undrained(start):
    site = await start(automatic=["drain"])
    await site.flap(ADAPTER, steps=8)
    await site.repaired()
    await site.step(6)
    site.rig.bounce("h1:mlx5_1")
    await site.step(9)
    assert site.device.out == {"h1"}
    await site.step(8)
    assert not site.device.out


async def test_a_persons_drain_is_undone_only_by_a_person(start):
    site = await start(automatic=BOTH)
    await site.flap(ADAPTER, steps=3)
    await site.ask("drain", "h1", comment="GPU swap, keep out")
    await site.repaired()
    await site.step(20)
    assert site.device.out == {"h1"}
    assert site.states[-1] == ("undrain", "h1", "proposed")


async def test_a_host_whose_fault_was_not_seen_to_end_stays_drained(start):
    site = await start(Rig(jobs=(), interval=1800), automatic=["drain"])
    site.rig.down(ADAPTER)
    await site.step(6)
    assert site.device.out == {"h1"}
    site.rig.silent.update(site.rig.ends(ADAPTER))
    await site.step(110)
    assert not any(x.kind == "link_down" for x in site.snapshot.incidents)
    assert site.device.out == {"h1"}


def twin_module():
    rig = Rig(pods=2, jobs=(job(nodes=("h1", "h3"), comm_share=0.05),))
    for leaf in range(8):
        for spine in (1, 2):
            rig.cable(f"l{leaf}:{52 + spine}", f"s{spine}:{leaf + 11}")
    twins = "l0:51", "l0:53"
    rig.details = dict.fromkeys(twins, Details(Module(part="twin", serial="MT123")))
    return rig, twins


async def test_the_links_of_one_module_share_their_saving_and_their_repair(start):
    rig, twins = twin_module()
    site = await start(rig, rules=ADAPTIVE)
    await site.flap(*twins, steps=20)
    saved = [x.would_have_saved.expected for x in site.record if x.state == "proposed"]
    assert len(saved) == 2
    assert 0 < sum(saved) <= site.incident.impact.gpu_hours_lost.expected
    for name in twins:
        assert (await site.ask("isolate", name)).error is None
    await site.repaired()
    await site.step(3)
    assert [x[::2] for x in site.states[-2:]] == [("restore", "proposed")] * 2


async def test_a_restart_loses_none_of_a_proposals_saving(start):
    sites = [await start(busy_rig(), rules=ADAPTIVE) for _ in range(2)]
    for site in sites:
        await site.flap(TRUNK, steps=12)
    await sites[0].stop()
    sites[0].start()
    for site in sites:
        await site.flap(TRUNK, steps=3)
    restarted, steady = (x.record[0].would_have_saved.expected for x in sites)
    assert restarted == pytest.approx(steady) != 0


@pytest.mark.parametrize("disables", [True, False], ids=["disabled", "still trained"])
async def test_an_isolation_changes_nothing_about_a_job_that_has_ended(start, disables):
    site = await start(disables=disables)
    await site.flap(ADAPTER, steps=1)
    await site.step(5)
    began = site.rig.now
    site.rig.jobs = (job(start=began),)
    await site.ask("drain", "h1")
    await site.step(5)
    site.rig.jobs = (job(start=began, end=site.rig.now + 1, outcome=Outcome.FAILED),)
    await site.step(2)
    for verb in ("isolate", "restore"):
        assert (await site.ask(verb, ADAPTER)).error is None
        await site.step(3)
        (run,) = site.snapshot.jobs
        assert (run.verdict.blame, run.cost.gpu_hours_lost.high) == ("no_evidence", 0)


async def test_a_host_that_is_put_back_with_its_link_isolated_is_pointed_out(start, caplog):
    site = await start(automatic=BOTH)
    await site.ask("drain", "h1")
    await site.step(2)
    await site.ask("isolate", ADAPTER)
    site.device.set("h1", False)
    with caplog.at_level("INFO"):
        await site.step(8)
    assert "l0:1 ↔ h1:mlx5_0 is still isolated, so a job there may fail" in caplog.text
    assert site.states[-1] == ("drain", "h1", "proposed")


async def test_advice_does_not_ask_for_a_drain_that_is_done(start):
    site = await start(Rig(jobs=(job(),)), automatic=BOTH)
    await site.flap(ADAPTER, steps=8)
    assert site.incident.lead.action.startswith("No new job can start on h1; train would abort.")


async def test_the_first_request_waits_for_the_traffic_to_be_measured(tmp_path):
    site = Site(tmp_path, Rig(pods=2))
    await site.step()
    request = asyncio.create_task(site.ask("isolate", TRUNK))
    await site.step()
    assert (await request).error is None
    await site.stop()


@pytest.mark.parametrize("disables", [True, False], ids=["disabled", "still trained"])
async def test_a_job_that_fails_on_an_isolated_link_is_not_cleared(start, disables):
    site = await start(disables=disables)
    await site.ask("drain", "h1")
    await site.step(2)
    await site.ask("isolate", ADAPTER)
    await site.step(2)
    began = site.rig.now
    site.rig.jobs = (job(start=began),)
    await site.step(2)
    site.rig.jobs = (job(start=began, end=site.rig.now + 1, outcome=Outcome.FAILED),)
    await site.step(2)
    assert site.snapshot.jobs[0].verdict.blame != "no_evidence"


async def test_an_action_takes_the_names_that_are_printed(start):
    site = await start()
    asked = ("isolate", "link l0:51 <-> s1:1"), ("drain", "host H1")
    targets = [(await site.ask(*each, dry_run=True)).action.target for each in asked]
    assert targets == ["s1:1", "h1"]
    with pytest.raises(InputError, match="h1:mlx5_0 is a port; drain takes a host"):
        await site.ask("drain", "h1:mlx5_0")


async def test_advice_and_check_count_the_links_that_others_isolated(start):
    site = await start(disables=False)
    await site.flap(TRUNK)

    async def told(theirs, answers=True):
        site.device.theirs, site.device.answers = set(theirs), answers
        await site.flap(TRUNK, steps=1)
        (flap,) = (x for x in site.snapshot.incidents if x.kind == "flap")
        return flap.lead.action, check(site.snapshot, ["h2"])["hosts"][0]

    action, host = await told([])
    assert ("safe to disable" in action, host["status"]) == (True, "ok")
    action, host = await told(["s2:1"])  # The leaf's other uplink.
    assert ("not safe now" in action, "safe to disable" in action) == (True, False)
    action, host = await told([TRUNK, "s2:1"])
    assert action.startswith("UFM lists the link as unhealthy")
    assert "l0 has no working link" in host["summary"]
    action, host = await told(["l1:2"])
    assert (host["summary"], host["aborts_jobs"]) == ("h2:mlx5_1 ↔ l1:2 is unhealthy in UFM", True)
    action, host = await told([], answers=False)
    assert "unknown: others may have isolated links: the device does not answer" in action
    assert ("safe to disable" in action, host["status"]) == (False, "unknown")


@pytest.mark.parametrize(
    ("comm_share", "flaps", "state"),
    [(0.01, False, "proposed"), (0.6, False, "done"), (0.01, True, "done")],
)
async def test_a_drain_is_automatic_only_if_the_fault_is_worth_the_host(
    start, comm_share, flaps, state
):
    running = job(gpus=24, comm_share=comm_share)
    site = await start(Rig(jobs=(running,)), automatic=BOTH)
    site.rig.set_link(ADAPTER, lanes=2, speed_gbps=200)
    await site.flap(*[ADAPTER] * flaps, steps=10)
    site.rig.jobs = (replace(running, end=site.rig.now + 1),)  # An idle host's fault is no worse.
    await site.step(3)
    assert site.states[0] == ("drain", "h1", state)
    assert ("less than the 8 GPUs" in (site.record[0].problem or "")) == (state == "proposed")
