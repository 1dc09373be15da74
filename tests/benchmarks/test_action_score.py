"""Small versions of `make action-score`, and checks of the accounts that it rests on."""

import pytest

from fabwatch.emulator.shapes import build_fabric
from fabwatch.model.actions import ActionState, Assessment
from fabwatch.util.units import HOUR
from tests.benchmarks.actions import account
from tests.benchmarks.actions.month import Interval, Month, Run, Shape
from tests.benchmarks.actions.safety import ABORTS, CUTS_OFF, run_cases
from tests.oracles.flows.collectives import Collective, Job
from tests.oracles.flows.network import Network

SHIFT = Shape("small", days=0.35, rate=4000, median_repair=3 * HOUR, job_seconds=(HOUR / 4, HOUR))
JOB = Job("train", tuple(f"node{number:03}" for number in range(1, 17)), Collective.ALL_TO_ALL, 0.2)
HOST_LINK, TRUNK = 0, 64  # Of the small fabric. Both are leaf01's.
QUIET = Interval((JOB,), frozenset(), {}, (), 0)


@pytest.mark.slow
async def test_automatic_actions_cut_each_faults_cost_and_proposals_change_nothing():
    month = Month(0, SHIFT)
    lost, unwatched = account.Account(month).lost, Run(month).unwatched()
    proposing = await Run(month).watched("adaptive", [])
    assert proposing.intervals == unwatched.intervals
    assert any(x.proposed_at for x in proposing.actions)

    acting = await Run(month).watched("adaptive", ["isolate", "drain"])
    done = {x.verb for x in acting.actions if x.state is ActionState.DONE and x.is_automatic}
    assert done == {"isolate", "restore", "drain", "undrain"}
    without, with_actions = lost(unwatched.intervals), lost(acting.intervals)
    assert len(+without) == 3
    assert all(with_actions[fault] < 0.75 * hours for fault, hours in (+without).items())
    assert with_actions[account.HOST, account.IDLE] > 0
    assert with_actions[account.HOST, account.ABORTS] == 0


@pytest.mark.slow
async def test_no_allowed_action_aborts_a_job_or_cuts_off_a_host():
    counts, violations = await run_cases([*range(7), 43, 115])  # The last two meet unseen jobs.
    assert not violations
    assert all(counts[who, "allowed"] for who in ("requested", "forced"))
    assert all(counts["forced", f"refused: {harm}"] for harm in (ABORTS, CUTS_OFF))


@pytest.mark.slow
async def test_without_the_guards_the_same_cases_do_harm(monkeypatch):
    monkeypatch.setattr(Assessment, "refusals", lambda self, force=False: [])
    counts, _ = await run_cases(range(3))
    assert all(counts["requested", harm] for harm in (ABORTS, CUTS_OFF))


def test_a_path_down_and_up_again_is_no_route():
    fabric = build_fabric("hosts=6,rails=1,radix=4")
    network, links = Network(fabric.topology), fabric.topology.links
    cut = {("leaf01", "spine01"), ("leaf02", "spine02")}
    capacity = network.capacity({n: 0 for n, x in enumerate(links) if (x.a.node, x.b.node) in cut})
    assert network.reaches(capacity, up_down=False).all()
    first, second, third = network.adapters(["node001", "node003", "node005"]).ravel()
    reaches = network.reaches(capacity, up_down=True)
    assert reaches[first, [second, third]].tolist() == [False, True]


@pytest.mark.parametrize(
    ("change", "cause", "share"),
    [
        # The link is down for 10 s, which takes three timeouts.
        ({"flaps": {HOST_LINK: 2}}, (account.HOST, account.FLAPS), 2 * 3 * 4.295 / 300),
        ({"flaps": {TRUNK: 2}}, (account.TRUNK, account.FLAPS), 2 * 4.295 / 300),
        # This loss leaves 0.988 * 0.160 of the bandwidth.
        ({"losses": ((2 * HOST_LINK, 1e-4),)}, (account.HOST, account.ERRORS), 0.5155),
        # 8 of a host's 15 peers are in the other pod, by way of 8 uplinks.
        ({"losses": ((2 * TRUNK, 15e-4),)}, (account.TRUNK, account.ERRORS), 0.5155),
        ({"isolated": frozenset({TRUNK})}, (account.TRUNK, account.REROUTES), 4.295 / 300),
        ({"isolated": frozenset({HOST_LINK})}, (account.HOST, account.ABORTS), 5),
        ({"idle_hosts": 4}, (account.HOST, account.IDLE), 0.25),
    ],
)
def test_the_account_of_one_interval(change, cause, share):
    month = Month(0, SHIFT._replace(days=0))
    month.faults = [(HOST_LINK, {"down_for": 10})]
    lost = account.Account(month).lost([QUIET, QUIET._replace(**change)])
    assert +lost == {cause: pytest.approx(share * 64 / 12, rel=0.002)}


def test_the_account_charges_for_isolated_uplinks():
    # Two uplinks are left for 8 * 8 / 15 adapters' worth of traffic.
    out = QUIET._replace(isolated=frozenset(range(TRUNK, TRUNK + 6)))
    lost = account.Account(Month(0, SHIFT._replace(days=0))).lost([out, out])
    share = 1 - 1 / (1 + 0.2 * (64 / 15 / 2 - 1))
    assert +lost == {(account.TRUNK, account.BANDWIDTH): pytest.approx(share * 64 / 12)}
