"""The verdict of `audit` and `analyze`: a fault, no fault, or "cannot tell, because"."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from typing_extensions import TypedDict

from fabwatch.util.units import plural

PASS, FAIL, UNPROVEN = "pass", "fail", "insufficient_evidence"
DEAD_CABLE = "dead_cable"
NO_PLAN = "with no --topology, one that was never up looks like an unused port"
NOT_ASKED = "ports stay Active after their manager stops, and no manager was asked"
ONLY_LOGS = "a log shows only some faults, and no error rates, speeds or light"
# A reader's warning includes these words if the input is incomplete.
MAY_BE_MISSING = "may be missing"
UNJUDGED = "left unjudged"  # The same, where the output itself is whole.


class OutcomeJson(TypedDict):
    verdict: str
    reasons: list[str]


def gaps_among(warnings: Iterable[str]) -> list[str]:
    return [x for x in warnings if MAY_BE_MISSING in x or UNJUDGED in x]


def verdict_json(has_faults: bool, reasons: Sequence[str]) -> OutcomeJson:
    verdict = FAIL if has_faults else UNPROVEN if reasons else PASS
    return {"verdict": verdict, "reasons": list(reasons)}


def verdict_text(report: Mapping[str, Any]) -> str:
    if report["verdict"] == UNPROVEN:
        return f"Cannot tell whether all is well: {'; '.join(report['reasons'])}."
    if report["verdict"] == FAIL:
        return "Faults were found."
    return "No fault was found, of the kinds that this input can show."


def cannot_show_lines(report: Mapping[str, Any], links: int) -> Iterator[str]:
    for each in report["cannot_show"]:
        where = f" on {plural(each['links'], 'link')}" if each["links"] not in (0, links) else ""
        shows = "shows {} only in part" if each.get("partly") else "cannot show {}"
        yield f"This input {shows.format(each['kind'])}{where}: {each['reason']}."
