"""What to try once a repair has failed: never the step that was just tried."""

from fabwatch.engine.incidents.diagnosis import Cause
from fabwatch.model.finding import Finding
from fabwatch.model.wiring import Wiring

_CABLE = "Replace {cable} between {place} and {far}."
_MODULES = "Replace the module at {place}, then the one at {far}."
_SPARE = "Move the link to a spare port, first at {place}, then at {far}."
_LAST = "Call the vendor: the fault is in none of the parts that were tried."

# By diagnosis or by hardware: the steps after the finding's own, in order.
_STEPS: dict[str | None, tuple[str, ...]] = {
    Cause.DIRTY_CONNECTOR: (
        "Replace {cable} between {place} and {far}: an end face may be scratched.",
        _MODULES,
        _SPARE,
    ),
    Cause.DAMAGED_FIBRE: (
        "Replace {cable} between {place} and {far}, by another route and past any patch panel.",
        _MODULES,
    ),
    Cause.FAILING_LASER: (_SPARE,),
    Cause.DEAD_LANE: (_SPARE,),
    Cause.OVERHEATING: ("Replace the module at {place}.", _SPARE),
    "shared_component": ("Replace the part that these links share, in {shared}.",),
    "rack": ("Replace the cables of these links, one at a time.",),
    "chassis": (),
    "pcie": ("Reseat the card of {place}.", "Replace the card of {place}, or its riser."),
    "nvlink": ("Reseat the board or tray of {place}.",),
    None: ("Replace {cable} and its modules, at {place} and {far}.", _SPARE),
}


def next_step(wiring: Wiring, finding: Finding, failures: int) -> str:
    """The action for a physical fault that has outlasted that many repairs."""
    evidence = finding.evidence
    named = evidence.get("act_at") or evidence.get("receiver")
    end = next((x for x in finding.ports if str(wiring.ports[x]) == named), finding.ports[0])
    case = evidence.get("diagnosis")
    if "shared" not in evidence and wiring.chassis(end):
        case = "chassis"
    elif finding.subject.type == "rack" and "shared" in evidence:
        case = "rack"
    elif wiring.inside_host[end]:
        case = "pcie" if wiring.is_pcie(end) else "nvlink"
    steps = (*_STEPS.get(case, _STEPS[None]), _LAST)
    step = steps[min(failures, len(steps)) - 1].format(
        cable=wiring.cable_name(end),
        place=wiring.place(end),
        far=wiring.place(wiring.peer[end]) if wiring.peer[end] >= 0 else "the far end",
        shared=evidence.get("shared"),
    )
    tried = "The last repair" if failures == 1 else f"{failures} repairs"
    return f"{step} {tried} did not hold."
