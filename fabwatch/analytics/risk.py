"""What fails next: a model, and its test forward in time against "links that failed before"."""

import json
import math
from typing import Any, NamedTuple

import numpy as np
from scipy.special import bdtrc, stdtr
from sklearn.linear_model import LogisticRegression

from fabwatch.analytics.signs import SIGNS, Past, Week
from fabwatch.model.risk import ForecastJson, ScoreJson, Suspect, WhyNot
from fabwatch.store.database import Reader
from fabwatch.util.arrays import Bools, Doubles, Floats, Indices, which
from fabwatch.util.units import DAY, WEEK, plural, rounded

_MIN_FAILURES = 20  # To learn from.
_MIN_TESTED, _MAX_TESTED = 4, 26  # Weeks.
_SIGNIFICANCE = 0.01  # It is low because the test is made again every week.
_MIN_LEAD = 1.25  # A large site can prove a lead that only comes of ranking past failures better.
_REFIT_AT_GROWTH = 1.3  # In the test, when there are this many times more failures to learn from.
_NEGATIVES_PER_WEEK = 200
_SHORTEST_LIST, _LONGEST_LIST, _MAX_SHARE_LISTED = 10, 200, 0.1
_DOUBLINGS = 3  # Of a sign's unit. Each has a weight of its own, and more adds nothing.
_MIN_REASON, _MAX_REASONS = math.log(1.5), 3  # A reason raises the odds by half.
_COSTS_AVERAGED = 500
_MODEL_SHOWN = 'A model chose these links. It beat the plain rule, "links that failed before"'
_RULE_SHOWN = "These are the links that failed before. The model is not shown, because it"

_UNITS = np.array([x.unit for x in SIGNS.values()], np.float32)[:, None]
_LATENESS, _FAILURES, _FAILED_REPAIRS = map(
    [*SIGNS].index, ("lateness", "failures", "failed_repairs")
)


class _Trial(NamedTuple):
    """A week's two lists, of the same length, as positions in `warned`."""

    warned: Bools
    rule: Indices
    model: Indices | None


class _Learner:
    """Logistic regression on the weeks that it has been given so far."""

    def __init__(self) -> None:
        self._rows: list[tuple[Floats, Bools, Doubles]] = []
        self._random = np.random.default_rng(0)
        self._fitted_on = self.failures = 0
        self.model: Any = None

    def add(self, week: Week) -> None:
        # Most links are plainly well, so few of those are kept, each standing for many.
        interest = 1 + _sizes(week.signs).sum(axis=0, dtype=np.float64) ** 2
        chances = np.minimum(interest * _NEGATIVES_PER_WEEK / interest.sum(), 1)
        chances[week.warned] = 1
        kept = self._random.random(len(chances)) < chances
        self._rows.append((week.signs[:, kept], week.warned[kept], 1 / chances[kept]))
        self.failures += int(week.warned.sum())

    def fit(self, at_growth: float = 1) -> None:
        if self.failures >= max(_MIN_FAILURES, at_growth * self._fitted_on):
            signs, warned, weights = (np.hstack(x) for x in zip(*self._rows, strict=True))
            if not warned.all():
                self.model = LogisticRegression(solver="newton-cholesky")
                self.model.fit(_features(signs).astype(np.float64), warned, weights)
                self._fitted_on = self.failures

    def effects(self, signs: Floats) -> Doubles:
        """Return what each sign adds to each link's log odds."""
        steps = _features(signs)[:, : _DOUBLINGS * len(SIGNS)]
        weighted = steps * self.model.coef_[0, : steps.shape[1]]
        effects: Doubles = weighted.reshape(-1, _DOUBLINGS, len(SIGNS)).sum(axis=1)
        return effects

    def best(self, signs: Floats, count: int) -> Indices:
        return _highest(_features(signs) @ self.model.coef_[0].astype(np.float32), count)

    def list_length(self, links: int) -> int:
        """Return how many links to list: as many as fail in a usual week."""
        usual = round(self.failures / max(len(self._rows), 1))
        return min(max(usual, _SHORTEST_LIST), _LONGEST_LIST, math.ceil(links * _MAX_SHARE_LISTED))


def risk(database: Reader, now: float, links: Indices) -> tuple[ForecastJson, list[Suspect]]:
    """Test the model, and list those of the links, by id, that are likeliest to warn in a week."""
    past, learner = Past(database, now), _Learner()
    trials = []
    for week in past.weeks():  # A week is tested before it is learnt from.
        if week.start > now - (_MAX_TESTED + 1) * WEEK:
            learner.fit(_REFIT_AT_GROWTH)
            rule = _plain_rule(week.signs, learner.list_length(len(week.links)))
            if rule.size:
                chosen = learner.best(week.signs, len(rule)) if learner.model else None
                trials.append(_Trial(week.warned, rule, chosen))
        learner.add(week)
    forecast = _verdict(trials, learner.failures)
    forecast["gpu_hours_per_failure"] = _mean_cost(database, past)
    links = past.stored(links)
    signs, count = past.signs(links, int(now // DAY)), learner.list_length(len(links))
    if forecast["method"] == "model":
        learner.fit()
        return forecast, _model_suspects(learner, links, signs, count)
    score = forecast["plain_rule"]
    # Half a hit is added, since no hit so far does not make the chance zero.
    chance = (score["hits"] + 0.5) / (score["listed"] + 1) if score else None
    shown = _LATENESS, _FAILURES, _FAILED_REPAIRS
    return forecast, [
        Suspect(links.item(x), chance, _words(signs[:, x], [y for y in shown if signs[y, x]]))
        for x in _plain_rule(signs, count)
    ]


def _sizes(signs: Floats) -> Floats:
    """Return how often each sign has doubled from its unit. An unknown one has not."""
    sizes: Floats = np.log2(np.fmax(signs / _UNITS, 1).clip(max=2**_DOUBLINGS))
    return sizes


def _features(signs: Floats) -> Floats:
    """Return a row for each link: each doubling of each sign, and which signs are unknown."""
    sizes = _sizes(signs)
    steps = [(sizes - x).clip(0, 1) for x in range(_DOUBLINGS)]
    return np.concatenate([*steps, np.isnan(signs[:_LATENESS])]).T


def _plain_rule(signs: Floats, count: int) -> Indices:
    """List the links that failed before, by their failures over the time since the last one."""
    failed = which(signs[_FAILURES] > 0)
    return failed[_highest(signs[_FAILURES, failed] * signs[_LATENESS, failed], count)]


def _highest(scores: Floats, count: int) -> Indices:
    top = np.argpartition(-scores, count)[:count] if count < len(scores) else np.arange(len(scores))
    return top[np.argsort(-scores[top], kind="stable")]


def _model_suspects(learner: _Learner, links: Indices, signs: Floats, count: int) -> list[Suspect]:
    if not (chosen := learner.best(signs, count)).size:
        return []
    links, signs = links[chosen], signs[:, chosen]
    chances, suspects = learner.model.predict_proba(_features(signs))[:, 1], []
    for row, effects in enumerate(learner.effects(signs)):
        reasons = [x for x in np.argsort(-effects)[:_MAX_REASONS] if effects[x] >= _MIN_REASON]
        if reasons:
            words = _words(signs[:, row], reasons)
            suspects.append(Suspect(links.item(row), chances.item(row), words))
    return suspects


def _words(signs: Floats, chosen: list[int]) -> list[str]:
    return [[*SIGNS.values()][x].words(signs.item(x)) for x in chosen]


def _verdict(trials: list[_Trial], failures: int) -> ForecastJson:
    paired = [x for x in trials if x.model is not None]
    rule = _score([(x.warned, x.rule) for x in paired or trials])
    model = _score([(x.warned, x.model) for x in paired if x.model is not None])
    p_value = _p_value(paired) if len(paired) >= _MIN_TESTED else None
    why_not: WhyNot | None = "too_little_history"
    summary = (
        f"{_RULE_SHOWN} has too little history: it needs {_MIN_FAILURES} failures to learn from and"
        f" then {_MIN_TESTED} weeks of testing, and has had {failures:,} and {len(paired)}."
    )
    if model and rule and p_value is not None:
        if p_value <= _SIGNIFICANCE and model["hits"] >= _MIN_LEAD * rule["hits"]:
            why_not, verdict = None, _MODEL_SHOWN
        else:
            why_not, verdict = "no_better", f"{_RULE_SHOWN} did not clearly beat that plain rule"
        summary = (
            f"{verdict}: in {plural(model['weeks'], 'week')} of testing, {model['hits']:,} of the"
            f" {plural(model['listed'], 'link')} that it listed warned within a week, against"
            f" {rule['hits']:,} of the rule's."
        )
    return {
        "method": "plain_rule" if why_not else "model",
        "why_not_model": why_not,
        "summary": summary,
        "model": model,
        "plain_rule": rule,
        "p_value": None if p_value is None else rounded(p_value, 2),
        "gpu_hours_per_failure": None,
    }


def _score(lists: list[tuple[Bools, Indices]]) -> ScoreJson | None:
    if not lists:
        return None
    counts = [(len(chosen), warned[chosen].sum(), warned.sum()) for warned, chosen in lists]
    listed, hits, failures = np.sum(counts, axis=0).tolist()
    return {
        "weeks": len(lists),
        "listed": listed,
        "hits": hits,
        "failures": failures,
        "precision": round(hits / listed, 4),
        "recall": round(hits / failures, 4) if failures else None,
    }


def _p_value(trials: list[_Trial]) -> float:
    """Return the chance of such a lead if the two lists were as good as each other.

    It is the larger of two. A sign test takes the hits that only one list had. A t-test takes the
    weeks, since one cause can fail many links in one week.
    """
    hits = [[{*y[x.warned[y]]} for y in (x.model, x.rule) if y is not None] for x in trials]
    won, lost = np.array([(len(model - rule), len(rule - model)) for model, rule in hits]).T
    if (lead := won - lost).sum() <= 0:
        return 1.0
    error = max(lead.std(ddof=1), 1e-9) / math.sqrt(len(lead))
    by_week = stdtr(len(lead) - 1, -lead.mean() / error)
    return float(max(bdtrc(won.sum() - 1, won.sum() + lost.sum(), 0.5), by_week))


def _mean_cost(database: Reader, past: Past) -> float | None:
    """Return the mean GPU-hours of the latest failures that are over, and whose cost is known."""
    query = (
        "SELECT avg(CASE WHEN NOT json_valid(json) THEN NULL"
        " WHEN json_extract(json, '$.impact.priced')"
        " THEN json_extract(json, '$.impact.gpu_hours_lost.expected') END)"
        " FROM incidents WHERE +resolved AND id IN (SELECT value FROM json_each(?))"
    )
    latest = past.failures["incident"].tail(_COSTS_AVERAGED).tolist()
    ((mean,),) = database.rows(query, json.dumps(latest))
    return None if mean is None else rounded(mean)
