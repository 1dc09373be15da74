"""The scorecard's own rules, and a small slice of it that is held to its targets."""

from dataclasses import replace
from functools import cache

import pytest

from fabwatch.emulator.emulator import Emulator
from fabwatch.emulator.source_table import SOURCE_TYPES
from fabwatch.model.kinds import Kind
from tests.benchmarks.scorecard.cases import CASES
from tests.benchmarks.scorecard.judging import judge, score_run
from tests.benchmarks.scorecard.report import MAX_FALSE, MAX_INCIDENTS, MIN_FOUND, Total
from tests.benchmarks.scorecard.running import Recording
from tests.benchmarks.scorecard.scenarios import Drawn, Run, draw_run
from tests.benchmarks.scorecard.setups import HABITS, SETUPS
from tests.emulator.emulating import emulator

RUN = Run("infiniband", 300, False, 0)


@cache
def recorded(source="infiniband"):
    """A run in which one trunk goes down after an hour."""
    fault = {"kind": "link_down", "name": "link_down 0", "on": "trunk", "start": "1h"}
    scenario = emulator(fault, source=[{"type": source}], interval=300, duration="2h").scenario
    return Recording(Drawn(scenario, has_plan=True, has_jobs=True), 0).run()


def judged(monkeypatch, *changes):
    """Judge that run as if the engine had given one warning for each change to its own."""
    recording = recorded()
    (page,) = recording.pages.values()
    pages = [change(page) for change in changes]
    monkeypatch.setattr(recording, "reports", pages)
    monkeypatch.setattr(recording, "pages", dict(enumerate(pages)))
    return judge(RUN, recording)


def test_a_right_warning_finds_its_fault_whose_link_is_not_counted_as_healthy():
    score = judge(RUN, recorded())
    assert [(x.case, x.hidden) for x in score.verdicts] == [("link_down", False)]
    assert 300 <= score.verdicts[0].delay <= 600
    assert (score.false, score.incidents) == ([], [("link_down", 1)])
    assert score.link_days == pytest.approx(127 / 12)


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(lambda x: x._replace(links=frozenset({0})), id="another link"),
        pytest.param(lambda x: x._replace(time=3000), id="before it began"),
        pytest.param(
            lambda x: x._replace(finding=replace(x.finding, kind=Kind.MISWIRED)), id="another kind"
        ),
    ],
)
def test_a_wrong_warning_is_both_a_miss_and_false(monkeypatch, change):
    score = judged(monkeypatch, change)
    assert (score.verdicts[0].delay, len(score.false)) == (None, 1)


def test_a_second_warning_counts_against_its_cause(monkeypatch):
    score = judged(monkeypatch, lambda x: x, lambda x: x._replace(incident=2))
    assert score.incidents == [("link_down", 2)]


def test_a_trunk_is_hidden_from_hosts_and_adds_no_link_days():
    score = judge(RUN, recorded("sysfs"))
    assert score.verdicts[0].hidden
    assert score.link_days == pytest.approx(64 / 12)


def test_every_real_source_is_scored_with_its_own_lies():
    used = {name for setup in SETUPS.values() for name in setup.sources}
    assert used == set(HABITS) == SOURCE_TYPES.keys() - {"emulator"}


def test_every_case_is_drawn_and_fits_its_fabric():
    drawn = set()
    for name in SETUPS:
        for seed in range(5):
            scenario = draw_run(Run(name, 300, False, seed)).scenario
            Emulator(scenario, seed, 0)
            drawn |= {fault.name.split()[0] for fault in scenario.fault if fault.name}
    assert drawn == set(CASES)


@pytest.mark.slow
def test_a_slice_meets_the_targets():
    setups = ("infiniband", "ufm", "gnmi+ethtool", "nvlink")
    scores = [score_run(Run(name, 300, False, 20)) for name in setups]
    total, notes = Total(scores), [note for score in scores for note in score.notes]
    assert total.faults >= 20
    assert total.found >= MIN_FOUND, notes
    assert total.false_rate <= MAX_FALSE, notes
    assert total.per_cause <= MAX_INCIDENTS, notes
