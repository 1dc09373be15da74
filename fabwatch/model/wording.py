"""Describes costs and places in the same words for chat, the page and the terminal."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from fabwatch.model.actions import ActionJson, ActionState, ActionVerb, fabwatch_command
from fabwatch.model.cost import LostMoneyJson, ObservationJson, TotalCostJson
from fabwatch.model.estimate import RangeJson
from fabwatch.model.incident import ImpactJson, IncidentJson, LossJson
from fabwatch.util.units import list_some, plural

UNKNOWN_COST = "Unknown: what these routes cost depends on the traffic."
_JOBS_NAMED, _TARGETS_NAMED = 3, 2
# By the type of a subject or a target. Any other is its type and its name, as in "rack 4".
_PARTS = {"node": "{}", "nodes": "{}", "room": "the room", "fabric": "the fabric"}


def part_text(kind: str, name: object) -> str:
    return _PARTS.get(kind, f"{kind} {{}}").format(name)


def shared_part(incident: IncidentJson) -> str | None:
    """Name the module, node, rack, job or the like that an incident is about, if it is no link."""
    shared: str | None = incident["findings"][0]["evidence"].get("shared")
    target = next((each["target"] for each in incident.get("remedies", ())), None)
    is_wide = shared or not 0 < len(incident["ports"]) <= 2
    if is_wide and target and target["type"] not in ("port", "source"):
        return part_text(target["type"], target["name"])
    return shared


class ActionRow(NamedTuple):
    label: str
    text: str
    is_command: bool = False


def action_rows(
    incident: IncidentJson | None, actions: Sequence[ActionJson], able: Collection[str] = ()
) -> list[ActionRow]:
    """Say what to run, what a guard blocks and what is done.

    `actions` wait or are in effect. `able` are verbs that an actuator has, whose proposals may be
    yet to come. A device's own command bypasses the guards, so it gives way to an actuator.
    """
    targets: dict[str, list[ActionRow]] = {}
    for action in sorted(actions, key=lambda x: not x["in_effect"]):
        if rows := _action_rows(action):
            # An undo that waits takes the place of the line that says how to undo.
            targets[action["target"]] = targets.get(action["target"], [])[:1] + rows
    handled = {x["target"] for x in actions if x["actuator"]}
    is_open = incident and not (incident["resolved_at"] or incident.get("mitigated"))
    for each in incident.get("commands", ()) if incident and is_open else ():
        verb, target = ActionVerb(each["verb"]), each["target"]
        run, undo = each["command"], each["undo"]
        if verb in able:
            run, undo = fabwatch_command(verb, target), fabwatch_command(verb.opposite, target)
        if target not in handled:
            rows = [ActionRow("Run", run, True), ActionRow("Undo", undo, True)]
            targets.setdefault(target, []).extend(rows)
    shown = [row for rows in list(targets.values())[:_TARGETS_NAMED] for row in rows]
    more = len(targets) - _TARGETS_NAMED
    return shown + [ActionRow("More", f"{more:,} more, on the page and in the JSON")] * (more > 0)


def _action_rows(action: ActionJson) -> list[ActionRow]:
    verb, target = ActionVerb(action["verb"]), action["target"]
    if action["state"] == ActionState.BLOCKED:
        return [ActionRow("Guard", f"{verb} {target} is blocked: {action['reason']}")]
    if action["state"] == ActionState.PROPOSED:
        return [ActionRow("Run", fabwatch_command(verb, target), True)] * bool(action["actuator"])
    has = "has" if action["state"] == ActionState.DONE else "may have"
    return [
        ActionRow("Done", f"{action['by']} {has} {verb.past} {target}"),
        ActionRow("Undo", fabwatch_command(verb.opposite, target), True),
    ]


def breaker_rows(reason: str | None) -> list[ActionRow]:
    tripped = ActionRow("Breaker", f"TRIPPED ({reason}); nothing is automatic")
    return [tripped, ActionRow("Reset", "fabwatch actions --reset-breaker", True)] if reason else []


def cost_text(impact: ImpactJson, ongoing: bool = True) -> str:
    if UNKNOWN_COST in impact["assumptions"]:
        return UNKNOWN_COST
    if not impact["priced"]:
        return (
            "Unknown: that needs the cabling, and either jobs on known hosts or traffic counters."
        )
    jobs = [job_text(name, impact["job_titles"].get(name)) for name in impact["jobs"]]
    whose = f" of {list_some(jobs, _JOBS_NAMED)}" if jobs else ""
    loss = impact["utilization_loss"]
    if impact["gpus_affected"] and loss["high"]:
        is_past = not ongoing or _has_stopped(impact) or impact.get("jobs_ended")
        share = ("lost {} while it lasted" if is_past else "losing {}").format(
            range_text(loss, 100, "%")
        )
        who = f"{plural(impact['gpus_affected'], 'GPU')}{whose} {share}"
        if is_past and ongoing and impact["gpus_lost"]["expected"]:
            who += f", and {_rate_text(impact)}"
    elif impact["gpus_at_risk"]:
        who = f"{plural(impact['gpus_at_risk'], 'GPU')}{whose} at risk"
    else:
        who = "No job affected" if impact["gpu_hours_stranded"] else "No GPUs affected"
    sentences = [f"{who}; {total_text(impact)}{' so far' if ongoing else ''}."]
    if stranded := stranded_text(impact):
        sentences.append(stranded)
    return " ".join([*sentences, *map(observed_text, impact["observed"][:1])])


def brief_cost_text(impact: ImpactJson, ongoing: bool = True) -> str:
    """Describe a cost in a few words, for a list. The text is empty if there is no cost."""
    loss, hours = impact["utilization_loss"], impact["gpu_hours_lost"]["expected"]
    if not ongoing or _has_stopped(impact):
        return f"{number_text(hours)} GPU-hours lost" if hours else ""
    if impact.get("jobs_ended") and impact["gpus_lost"]["expected"]:
        return _rate_text(impact)
    jobs = [job_text(name) for name in impact["jobs"]]
    whose = f" of {list_some(jobs, 1)}" if jobs else ""
    if impact["gpus_affected"] and loss["high"]:
        share = number_text(loss["expected"] * 100)
        share = f"at most {number_text(loss['high'] * 100)}" if share == "0" else share
        return f"{plural(impact['gpus_affected'], 'GPU')}{whose} losing {share}%"
    if impact["gpus_at_risk"]:
        return f"{plural(impact['gpus_at_risk'], 'GPU')}{whose} at risk"
    stranded = impact["gpus_stranded"]
    return f"{plural(stranded, 'GPU')} cannot be scheduled" if stranded else ""


def summed_cost_text(impacts: Sequence[ImpactJson]) -> str:
    """Describe several incidents' total cost. Losses add up, but counts of affected GPUs do not."""
    priced = [each for each in impacts if each["priced"]]
    if not priced:
        return cost_text(impacts[0])
    gpus, hours = (_sum([each[x] for each in priced]) for x in ("gpus_lost", "gpu_hours_lost"))
    sums = [each["money"] for each in priced if each["money"]]
    lost = _sum([x["lost"] for x in sums])
    total = _lost_text(hours, {"currency": sums[0]["currency"], "lost": lost} if sums else None)
    if gpus["high"]:
        total = f"the work of {range_text(gpus)} GPUs is being lost; {total} so far"
    unpriced = len(impacts) - len(priced)
    return total + (f"; {unpriced:,} not priced." if unpriced else ".")


def total_text(cost: TotalCostJson) -> str:
    return _lost_text(cost["gpu_hours_lost"], cost["money"])


def _lost_text(hours: RangeJson, money: LostMoneyJson | None) -> str:
    if not hours["high"]:
        return "no GPU-hours lost"
    worth = (
        f", about {number_text(money['lost']['expected'])} {money['currency']}," if money else ""
    )
    return f"{range_text(hours)} GPU-hours{worth} lost"


def stranded_text(cost: LossJson) -> str:
    gpus, hours = cost["gpus_stranded"], number_text(cost["gpu_hours_stranded"])
    if gpus:
        return f"{plural(gpus, 'GPU')} cannot be scheduled ({hours} GPU-hours so far)."
    return f"{hours} GPU-hours could not be scheduled." if hours != "0" else ""


def observed_text(observed: ObservationJson) -> str:
    before, now, loss = observed["before"], observed["now"], observed["utilization_loss"]
    change = f"step time went from {before:.3g} to {now:.3g} s"
    if observed["measure"] == "tensor_activity":
        change = f"tensor activity went from {before:.3g} to {now:.3g}"
    estimate = range_text(observed["estimate"], 100, "%")
    verdict = "as estimated" if observed["agrees"] else f"which disagrees with {estimate}"
    amount = f"{'a loss' if loss >= 0 else 'a gain'} of {number_text(abs(loss) * 100)}%"
    return f"Measured: {job_text(observed['job'])}'s {change}, {amount}, {verdict}."


def bad_readings_text(counts: Mapping[str, int]) -> str:
    """Describe the readings that were left out, by reason. The text is empty if none was."""
    reasons = ", ".join(f"{reason} {count:,}" for reason, count in counts.items() if count)
    return reasons and f"{plural(sum(counts.values()), 'bad reading')} left out ({reasons})"


def job_text(name: str, title: str | None = None) -> str:
    named = f"job {name}" if name[:1].isdigit() else name
    return f"{named} ({title})" if title and title != name else named


def range_text(estimate: RangeJson, scale: float = 1, unit: str = "") -> str:
    low, expected, high = (
        number_text(estimate[x] * scale) + unit for x in ("low", "expected", "high")
    )
    others = [end for end in (low, high) if end != expected]
    if len(others) == 1:
        return f"{expected} (perhaps {others[0]})"
    return f"{expected} ({low} to {high})" if others else expected


def _rate_text(impact: ImpactJson) -> str:
    return f"the work of {number_text(impact['gpus_lost']['expected'])} GPUs is still being lost"


def _has_stopped(impact: ImpactJson) -> bool:
    """Whether the loss is over. An incident keeps its last `utilization_loss` until it ends."""
    return bool(impact["utilization_loss"]["expected"] and not impact["gpus_lost"]["expected"])


def _sum(ranges: Sequence[RangeJson]) -> RangeJson:
    low, expected, high = (sum(each[x] for each in ranges) for x in ("low", "expected", "high"))
    return {"low": low, "expected": expected, "high": high}


def number_text(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 10 else f"{round(value, 1):zg}"
