"""A restart of the daemon does not change which runs a scheduler is seen to have."""

import pytest

from fabwatch.collectors.schedulers.base import RunHistory
from fabwatch.formats.schedulers.listing import Entry, Phase
from fabwatch.model.job import Job, Outcome
from fabwatch.model.state_codec import StateCodec


def running(start, *pods):
    return Entry(Job("train", ("h1", "h2"), 16, start), Phase.RUNNING, frozenset(pods))


@pytest.mark.parametrize(
    ("later", "runs"),
    [
        pytest.param(running(150, "b", "c"), [(100, None)], id="its oldest pod was replaced"),
        pytest.param(running(150, "c"), [(100, Outcome.REQUEUED), (150, None)], id="requeued"),
    ],
)
def test_runs_are_followed_across_a_restart(later, runs):
    old, new, arrays = RunHistory(), RunHistory(), {}
    old.update([running(100, "a", "b")], 120)
    old.sync_state(StateCodec(arrays, loading=False))
    new.sync_state(StateCodec(arrays, loading=True))
    assert [(job.start, job.outcome) for job in new.update([later], 160)] == runs
