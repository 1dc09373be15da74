"""Says whether a link that does more harm up than down can be disabled until it is mended."""

from dataclasses import replace

from fabwatch.engine.impact.removal import assess, everywhere
from fabwatch.engine.step import Step
from fabwatch.model.finding import Finding, Kind, Severity
from fabwatch.model.rules import Rules

_MOST_ADVISED = 16  # The oldest. A storm of faults calls for more than disabling ports.


class Advice:
    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._asked: object = None
        self._advice: dict[int, str] = {}

    def add_to(self, step: Step, findings: list[Finding]) -> list[Finding]:
        harmful = sorted((x for x in findings if _is_worse_up(step, x)), key=lambda x: x.began_at)
        links = list(dict.fromkeys(int(x.subject.name) for x in harmful))[:_MOST_ADVISED]
        if not links:
            return findings
        gbps = step.readings.working_gbps
        asked = links, step.placement.traffic, hash(gbps.tobytes())
        if asked != self._asked:
            self._asked, self._advice = asked, {}
            traffic, approved = step.placement.traffic, list[int]()
            if not step.placement.knows_jobs and not traffic.jobs:
                traffic = everywhere(self._rules, traffic.paths, step.now)
            for link in links:
                # Each of two parallel links may be safe to disable alone, and not both.
                removal = assess(self._rules, traffic, step.now, gbps, [*approved, link])
                port = step.wiring.ports[step.wiring.ends(link)[0]]
                if removal.objections:
                    beside = " as well as other faulty links" if approved else ""
                    text = f"Do not disable it{beside}: {removal.objections[0]}."
                else:
                    text = (
                        f"Until then it is safe to disable {port}: other paths can take its load."
                    )
                    approved.append(link)
                self._advice[link] = text
        return [
            replace(x, action=f"{x.action} {self._advice[int(x.subject.name)]}")
            if _is_worse_up(step, x) and x.subject.name in self._advice
            else x
            for x in findings
        ]


def _is_worse_up(step: Step, finding: Finding) -> bool:
    scope, link = finding.subject
    return (
        finding.kind in (Kind.FLAP, Kind.LINK_ERRORS)
        and finding.severity is not Severity.INFO
        and scope == "link"
        and link not in step.ledger.state.down
        and step.placement.traffic.paths.trunk(int(link)) is not None
    )
