"""Replies to queries, from Prometheus or a server with its API."""

import json
import math
from typing import Any, NamedTuple

import numpy as np

from fabwatch.util.arrays import Doubles
from fabwatch.util.errors import ParseError

_NOT_THE_API = "the reply is not from Prometheus's query API"


class InstantSample(NamedTuple):
    labels: dict[str, str]
    value: float  # NaN for anything that is not a number, such as a histogram.


class RangeSeries(NamedTuple):
    labels: dict[str, str]
    times: Doubles
    values: Doubles


def parse_vector(body: bytes) -> list[InstantSample]:
    data = _success(body).get("data")
    try:
        return [InstantSample(_labels(each), _value(each)) for each in _result(data, "vector")]
    except (AttributeError, KeyError, TypeError):
        raise ParseError(_NOT_THE_API) from None


def parse_matrix(body: bytes) -> tuple[list[RangeSeries], list[str]]:
    """Return a range query's series, and the server's warnings that they may be incomplete."""
    reply = _success(body)
    try:
        found = [_history(each) for each in _result(reply.get("data"), "matrix")]
        warnings = [" ".join(each.split())[:200] for each in reply.get("warnings") or ()]
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError):
        raise ParseError(_NOT_THE_API) from None
    return [each for each in found if each.times.size], warnings


def parse_label_values(body: bytes) -> list[str]:
    values = _success(body).get("data") or []
    if not isinstance(values, list):
        raise ParseError(_NOT_THE_API)
    return [each for each in values if isinstance(each, str)]


def error_message(body: bytes) -> str | None:
    """Return the error message in a reply, if it has one."""
    error = _load(body).get("error")
    return " ".join(error.split())[:200] if isinstance(error, str) else None


def _success(body: bytes) -> dict[str, Any]:
    reply = _load(body)
    if reply.get("status") != "success":
        raise ParseError(error_message(body) or _NOT_THE_API)
    return reply


def _result(data: Any, wanted: str) -> Any:
    if (kind := data["resultType"]) != wanted:
        what = "an instant vector" if wanted == "vector" else "a range vector"
        raise ParseError(f"the query gives a {kind}; it must give {what}")
    return data["result"] or ()


def _labels(series: dict[str, Any]) -> dict[str, str]:
    return {name: str(text) for name, text in series["metric"].items()}


def _history(series: dict[str, Any]) -> RangeSeries:
    points = series.get("values", ())
    times, values = (np.array([float(x[at]) for x in points], np.float64) for at in (0, 1))
    return RangeSeries(_labels(series), times, values)


def _load(body: bytes) -> dict[str, Any]:
    try:
        reply = json.loads(body)
    except (ValueError, RecursionError):
        return {}
    return reply if isinstance(reply, dict) else {}


def _value(sample: dict[str, Any]) -> float:
    try:
        return float(sample["value"][1])
    except (LookupError, OverflowError, TypeError, ValueError):
        return math.nan
