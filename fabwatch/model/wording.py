"""An incident's cost in words, the same in chat, on the page and in the terminal."""

from collections.abc import Mapping
from typing import Any

from fabwatch.model.units import plural

_JOBS_NAMED = 3


def cost_text(impact: Mapping[str, Any], ongoing: bool = True) -> str:
    """Take the `impact` of an incident's JSON."""
    if not impact["priced"]:
        return "Unknown: that needs the cabling, and a jobs table or traffic counters."
    jobs = impact["jobs"]
    named = ", ".join(jobs[:_JOBS_NAMED]) + (" and more" if len(jobs) > _JOBS_NAMED else "")
    whose = f" of {named}" if jobs else ""
    hours, loss = impact["gpu_hours_lost"], impact["utilization_loss"]
    if impact["gpus_affected"] and loss["high"]:
        verb = "losing" if ongoing else "lost up to"
        who = f"{plural(impact['gpus_affected'], 'GPU')}{whose} {verb} {range_text(loss, 100, '%')}"
    elif impact["gpus_at_risk"]:
        who = f"{plural(impact['gpus_at_risk'], 'GPU')}{whose} at risk"
    else:
        who = "No GPUs affected"
    total = f"{range_text(hours)} GPU-hours lost" if hours["high"] else "no GPU-hours lost"
    return f"{who}; {total}{' so far' if ongoing else ''}."


def range_text(estimate: Mapping[str, float], scale: float = 1, unit: str = "") -> str:
    low, expected, high = (_number(estimate[x] * scale) + unit for x in ("low", "expected", "high"))
    return expected if low == high else f"{expected} ({low} to {high})"


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 10 else f"{round(value, 1):g}"
