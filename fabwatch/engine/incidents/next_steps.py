"""Chooses the remedy to try after a repair has failed, never the one that was just tried."""

from fabwatch.engine.incidents.diagnosis import Cause
from fabwatch.engine.incidents.grouping import shared_target
from fabwatch.model.finding import Finding
from fabwatch.model.remedy import Remedies, Remedy, Verb, port_target
from fabwatch.model.wiring import Wiring

_SPARE, _MODULES = Remedy(Verb.MOVE_TO_SPARE_PORT), Remedy(Verb.REPLACE_MODULES)

# By diagnosis or by hardware: the steps that follow the finding's own remedies, in order.
_STEPS: dict[str | None, Remedies] = {
    Cause.DIRTY_CONNECTOR: (
        Remedy(Verb.REPLACE_CABLE, detail=": an end face may be scratched"),
        _MODULES,
        _SPARE,
    ),
    Cause.DAMAGED_FIBRE: (
        Remedy(Verb.REPLACE_CABLE, detail=", by another route and past any patch panel"),
        _MODULES,
    ),
    Cause.FAILING_LASER: (_SPARE,),
    Cause.DEAD_LANE: (_SPARE,),
    Cause.OVERHEATING: (Remedy(Verb.REPLACE_MODULE), _SPARE),
    "shared_component": (Remedy(Verb.REPLACE_SHARED_PART),),
    "rack": (Remedy(Verb.REPLACE_EACH_CABLE),),
    "chassis": (),
    "pcie": (Remedy(Verb.RESEAT_CARD), Remedy(Verb.REPLACE_CARD)),
    "nvlink": (Remedy(Verb.RESEAT_TRAY),),
    None: (Remedy(Verb.REPLACE_CABLE_AND_MODULES), _SPARE),
}


def next_step(wiring: Wiring, finding: Finding, failures: int) -> Remedy:
    """Return the remedy for a physical fault that has outlasted `failures` repairs."""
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
    steps = (*_STEPS.get(case, _STEPS[None]), Remedy(Verb.CALL_VENDOR))
    is_shared = case in ("shared_component", "rack") and finding.subject.type != "link"
    target = shared_target(finding.subject) if is_shared else port_target(wiring, end)
    return steps[min(failures, len(steps)) - 1]._replace(target=target)
