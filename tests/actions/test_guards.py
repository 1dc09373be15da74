"""Each guard refuses alone, in a case that differs in one way from one that is allowed."""

import socket
from dataclasses import replace

import pytest

from fabwatch.model.actions import ActionVerb, Breaker, Guard
from fabwatch.model.controls import Remark, Silence
from fabwatch.model.kinds import Kind
from fabwatch.model.source_health import SourceHealth
from fabwatch.model.subnet import Manager, ManagerState
from tests.support.rig import START, Rig, job

TRUNK, ADAPTER = "s1:1", "l0:1"  # The switch's end of l0:51, and of h1:mlx5_0.


async def refusing(site, verb="isolate", target=TRUNK):
    """Return the guards that refuse, and check that only cost and capacity can be forced."""
    before = list(site.device.writes)
    outcome = await site.ask(verb, target)
    guards = [x.guard for x in outcome.assessment.refusals()]
    assert (site.device.writes == before) == bool(guards) == bool(outcome.error)
    if guards:
        assert (outcome.action.state, outcome.action.by) == ("refused", "ana")
        forced = await site.ask(verb, target, force=True, dry_run=True)
        can_force = {"cost", "uplinks", "caps"} | ({"drained"} if verb == "undrain" else set())
        assert (forced.error is None) == (set(guards) <= can_force)
    return guards


async def silence(site, **covers):
    now = site.rig.now
    await site.monitor.add_silence(Silence(0, now, now + 3600, Remark(now), **covers))


def with_managers(rig, *managers):
    batch = rig.batch
    rig.batch = lambda: replace(batch(), managers=managers)
    return rig


def without(rig, *names):
    """Take cables out of the plan and the readings, as if they had never been seen."""
    for name in names:
        del rig.peer[rig.peer.pop(name)]
    rig.plan = replace(rig.plan, links=tuple(x for x in rig.plan.links if str(x.a) in rig.peer))
    return rig


async def test_an_idle_trunk_and_an_idle_drained_hosts_link_are_allowed(start):
    site = await start()
    assert await refusing(site) == await refusing(site, "drain", "h1") == []
    await site.step(2)
    assert await refusing(site, target=ADAPTER) == []


async def test_cost(start):
    site = await start(Rig(pods=2, jobs=(job(nodes=("h1", "h3")),)))
    await site.flap(TRUNK, steps=3)
    assert await refusing(site) == [Guard.COST]
    await site.flap(TRUNK, steps=50)  # Now the fault costs more than half the bandwidth would.
    assert await refusing(site) == []


@pytest.mark.parametrize(("load", "guards"), [(0, []), (0.3, [Guard.COST]), (None, [Guard.COST])])
async def test_with_no_job_source_only_a_fabric_that_is_seen_to_be_idle_has_no_job(
    start, load, guards
):
    rig = Rig(pods=2)
    if load is None:
        for counters in rig.counters.values():
            del counters["tx_bytes"]
    else:
        rig.load(load)
    assert await refusing(await start(rig)) == guards


@pytest.mark.parametrize("user", ["a job", "a job on one host", "traffic"])
async def test_jobs(start, user):
    jobs = {"a job": (job(),), "a job on one host": (job(nodes=("h1",)),), "traffic": ()}[user]
    site = await start(Rig(jobs=jobs))
    site.rig.load(0.3 * (user == "traffic"))
    await site.ask("drain", "h1")
    await site.step(2)
    assert await refusing(site, target=ADAPTER) == [Guard.JOBS]


async def test_a_host_counts_as_drained_only_from_the_next_list_of_jobs(start):
    site = await start()
    assert await refusing(site, target=ADAPTER) == [Guard.DRAINED]
    await site.ask("drain", "h1")
    await site.step()
    site.rig.inputs["jobs_age"] = 61  # A job may have begun just before the drain.
    await site.step()
    site.rig.now += 30
    assert await refusing(site, target=ADAPTER) == [Guard.DRAINED]
    assert await refusing(site, target=ADAPTER) == [Guard.DRAINED]
    site.rig.inputs["jobs_age"] = 0
    await site.step()
    assert await refusing(site, target=ADAPTER) == []


@pytest.mark.parametrize("how", ["through fabwatch", "at the scheduler"])
async def test_a_host_that_was_just_undrained_is_not_drained(start, how):
    site = await start()
    await site.ask("drain", "h1")
    await site.step(3)
    if how == "through fabwatch":
        await site.ask("undrain", "h1")
    else:
        site.device.set("h1", False)
    assert await refusing(site, target=ADAPTER) == [Guard.DRAINED]


async def test_where_nothing_can_drain_an_admin_can_isolate_an_idle_hosts_link(start):
    site = await start()
    site.device.verbs = (ActionVerb.ISOLATE,)
    await site.actions.reconfigure(site.config, site.actuators)
    assert (await site.ask("isolate", ADAPTER)).error
    assert (await site.ask("isolate", ADAPTER, force=True)).action.forced == (Guard.DRAINED,)


async def test_hosts_with_one_link(start):
    site = await start(Rig(rails=1, jobs=()))
    await site.ask("drain", "h1")
    await site.step(2)
    assert await refusing(site, target=ADAPTER) == [Guard.HOSTS]


async def test_hosts_behind_a_last_uplink(start):
    site = await start(min_uplinks=0)
    assert await refusing(site, target="l0:52") == []
    assert await refusing(site) == [Guard.HOSTS]


async def test_hosts_that_only_a_path_down_and_up_again_would_join(start):
    site = await start()
    assert await refusing(site, target="l1:52") == []
    assert await refusing(site) == [Guard.HOSTS]
    assert "l0 and l1 would have no route" in site.record[-1].problem


async def test_hosts_that_only_a_flapping_link_would_join(start):
    site = await start()
    await site.flap("l0:51", "l0:52")
    assert await refusing(site) == [Guard.HOSTS]


def four_uplinks():
    rig = Rig(jobs=())
    for leaf in range(4):
        for spine in (1, 2):
            rig.cable(f"l{leaf}:{52 + spine}", f"s{spine}:{leaf + 11}")
    return rig


@pytest.mark.parametrize("how", ["down", "isolated", "isolated by others", "never seen", "slow"])
async def test_uplinks(start, how):
    rig = without(four_uplinks(), "l0:54") if how == "never seen" else four_uplinks()
    site = await start(rig, min_uplinks=0.7, disables=False)
    assert (await site.ask("isolate", "l1:51", dry_run=True)).error is None
    if how == "isolated":
        await site.ask("isolate", "l0:54")
    elif how == "isolated by others":
        site.device.theirs.add("l0:54")
    elif how != "never seen":
        rig.down("l0:54") if how == "down" else rig.set_link("l0:54", speed_gbps=100)
        await site.step()
    assert await refusing(site) == [Guard.UPLINKS]


async def test_own_path_by_the_actuator(start):
    site = await start()

    async def own_path(action, snapshot):
        return "it is this node's only way to the port"

    site.device.own_path = own_path
    assert await refusing(site) == [Guard.OWN_PATH]


async def test_own_path_by_the_hosts_name(start, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "H1.example.org")
    site = await start()
    await site.ask("drain", "h1")
    await site.step(2)
    assert await refusing(site, target=ADAPTER) == [Guard.OWN_PATH]


@pytest.mark.parametrize(
    ("states", "guards"),
    [
        (["master"], []),
        ([], [Guard.MANAGER]),
        (["standby"], [Guard.MANAGER]),
        (["master"] * 2, [Guard.MANAGER]),
    ],
)
async def test_manager_missing(start, states, guards):
    managers = (Manager(x, x, 0, ManagerState(state), "h4") for x, state in enumerate(states, 1))
    assert await refusing(await start(with_managers(Rig(jobs=()), *managers))) == guards


async def test_managers_own_link(start):
    site = await start(with_managers(Rig(jobs=()), Manager(1, 1, 0, ManagerState.MASTER, "h1")))
    await site.ask("drain", "h1")
    await site.step(2)
    assert await refusing(site, target=ADAPTER) == [Guard.MANAGER]


@pytest.mark.parametrize("gap", ["link", "parallel link", "source", "scheduler", "daemon"])
async def test_data(start, gap):
    site = await start()
    rig = site.rig
    if "link" in gap:
        rig.silent.update(rig.ends(TRUNK if gap == "link" else "l0:52"))
    elif gap == "source":
        rig.sources = (SourceHealth("rig", START, START, error="it timed out"),)
    elif gap == "scheduler":
        rig.inputs["jobs_stale"] = True
    await site.step(4)
    site.stale = "the last sweep was long ago" if gap == "daemon" else None
    assert await refusing(site) == [Guard.DATA]


@pytest.mark.parametrize(("verb", "target"), [("isolate", TRUNK), ("drain", "h1")])
async def test_maintenance(start, verb, target):
    site = await start()
    await silence(site, patterns=("h2",), maintenance=True)
    assert (await site.ask(verb, target, dry_run=True)).error is None
    await silence(site, patterns=("l0:51", "h1"), maintenance=True)
    assert await refusing(site, verb, target) == [Guard.MAINTENANCE]


@pytest.mark.parametrize("by", ["node", "kind", "incident"])
async def test_silence(start, by):
    site = await start()
    await site.flap(TRUNK)
    await silence(site, kinds=(Kind.OPTICS,))
    assert (await site.ask("isolate", TRUNK, dry_run=True)).error is None
    covers = {"node": {"patterns": ("L0",)}, "kind": {"kinds": (Kind.FLAP,)}}
    await silence(site, **covers.get(by, {"key": site.incident.key}))
    assert await refusing(site) == [Guard.SILENCE]


async def test_a_person_can_always_undo(start):
    site = await start()
    await site.ask("isolate", TRUNK)
    await silence(site, patterns=("l0",), maintenance=True)
    site.stale = "the last sweep was long ago"
    assert await refusing(site, "restore") == []


async def test_the_hourly_cap_counts_what_was_undone_and_survives_a_restart(start):
    site = await start(Rig(jobs=(), interval=600), max_per_hour=1)
    await site.ask("drain", "h1")
    await site.ask("undrain", "h1")
    await site.stop()
    site.start()
    await site.step(5)
    assert await refusing(site, "drain", "h2") == [Guard.CAPS]
    await site.step(3)
    assert await refusing(site, "drain", "h2") == []


async def test_the_total_cap(start):
    site = await start(Rig(jobs=(), interval=600), max_isolated=1)
    await site.ask("isolate", "l1:51")
    await site.step(7)
    assert await refusing(site) == [Guard.CAPS]


async def test_a_small_cluster_is_never_drained_whole(start):
    site = await start(automatic=["drain"])
    await site.flap(*(f"h{x + 1}:mlx5_{x}" for x in range(4)), steps=12)
    assert len(site.device.out) == 2
    assert not site.snapshot.breaker.reason


async def test_primary(start):
    assert await refusing(await start(primary=socket.gethostname().upper())) == []
    site = await start(primary="the-other-one", automatic=["isolate"])
    await site.flap(TRUNK, steps=10)
    assert await refusing(site) == [Guard.PRIMARY]
    assert not site.device.writes


@pytest.mark.parametrize("how", ["others'", "out, with no mark", "no answer"])
async def test_device(start, how):
    site = await start()
    site.device.answers = how != "no answer"
    (site.device.theirs if how == "others'" else site.device.out).add("h1")
    assert await refusing(site, "drain", "h1") == [Guard.DEVICE]


async def test_breaker(start):
    site = await start(automatic=["isolate"])
    site.monitor.records.actions.set_breaker(Breaker("a storm", site.rig.now))
    await site.flap(TRUNK, steps=10)
    assert not site.device.writes
    assert site.record[0].problem == "the breaker is tripped: a storm"
    assert await refusing(site) == []  # It hands the decision to people.


@pytest.mark.parametrize("apart", [0, 1], ids=["at once", "a sweep apart"])
async def test_a_storm_trips_the_breaker_until_a_person_resets_it(start, apart):
    site = await start(Rig(hosts=12, jobs=()), automatic=["drain"], max_per_hour=3)
    links = [f"h{x + 1}:mlx5_{x % 4}" for x in range(8)]
    for count in range(1, 9):
        await site.flap(*links[:count], steps=apart)
    await site.flap(*links, steps=10)
    drained = set(site.device.out)
    assert len(drained) <= apart
    await site.stop()
    site.start()
    await site.flap(*links, steps=15)
    assert "failed within 10 min" in site.snapshot.breaker.reason
    assert site.device.out == drained
    await site.actions.reset_breaker("ana")
    await site.flap(*links, steps=8)
    assert not site.snapshot.breaker.reason
    assert ("ana", "breaker_reset") in site.log
    assert len(site.device.out) == 3


async def test_failing_actions_trip_the_breaker_and_are_not_repeated(start):
    site = await start(Rig(hosts=8, jobs=()), automatic=["drain"])
    site.device.obeys = False
    for count in range(1, 5):
        await site.flap(*(f"h{x + 1}:mlx5_{x}" for x in range(count)), steps=8)
    assert site.snapshot.breaker.reason == "3 automatic actions failed within an hour"
    assert len(site.device.writes) == 3


@pytest.mark.parametrize(
    ("speeds", "guards"),
    [
        pytest.param({"l0:52": 200, "l0:53": 200, "l0:54": 200}, [Guard.UPLINKS], id="slow"),
        pytest.param({f"l0:5{x}": 200 for x in range(1, 5)}, [Guard.UPLINKS], id="all slow"),
        pytest.param({f"l{x}:5{y}": 100 for x in range(4) for y in (3, 4)}, [], id="by design"),
    ],
)
@pytest.mark.parametrize("is_down", [False, True], ids=["up", "down just now"])
async def test_uplinks_are_measured_against_their_full_speed(start, speeds, guards, is_down):
    rig = four_uplinks()
    for name, gbps in speeds.items():
        rig.set_link(name, speed_gbps=gbps)
    site = await start(rig)
    if is_down:
        rig.down(TRUNK)
        await site.step()
    assert await refusing(site) == guards


async def test_a_guard_whose_source_is_missing_does_not_say_ok(start):
    async def passing(verb, target):
        outcome = await site.ask(verb, target, dry_run=True)
        return {x.guard for x in outcome.assessment.verdicts if x.ok}

    site = await start()
    assert await passing("isolate", TRUNK) >= {Guard.JOBS, Guard.COST, Guard.OWN_PATH, Guard.DATA}
    assert Guard.DATA not in await passing("drain", "unknown-host")
    site.rig.inputs["jobs_stale"], site.device.answers = True, False
    await site.step()
    assert not await passing("isolate", TRUNK) & {Guard.JOBS, Guard.COST, Guard.OWN_PATH}
