"""A switch or host that lost most of its links together."""

from collections.abc import Iterator

from fabwatch.engine.outages.restarts import NodeOutage
from fabwatch.engine.step import Step
from fabwatch.model.estimate import Range
from fabwatch.model.finding import Finding, Harm, Kind, Outage, Severity, Subject
from fabwatch.model.rules import Rules
from fabwatch.model.units import duration_text


class NodeDownDetector:
    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._was_working: dict[NodeOutage, bool] = {}

    def update(self, step: Step) -> Iterator[Finding]:
        known, self._was_working = self._was_working, {}
        for outage in step.ledger.restarts.outages.values():
            node = step.wiring.node_index.get(outage.node)
            if node is None:  # It has been renamed.
                continue
            new = outage not in known
            working = step.placement.was_working(node, outage.after) if new else known[outage]
            self._was_working[outage] = working
            if outage.last_active == step.now:
                yield self._finding(step, node, outage, new)

    def _finding(self, step: Step, node: int, outage: NodeOutage, new: bool) -> Finding:
        wiring, rule = step.wiring, self._rules.node_down
        is_host, working = bool(wiring.is_host[node]), self._was_working[outage]
        elapsed, rounds = step.now - outage.by, max(outage.downs.values())
        # Without a job source, a planned reboot and a crash look the same until it stays away.
        overdue = outage.is_down and elapsed >= rule.longest_reboot
        matters = not is_host or (working and (step.placement.knows_jobs or overdue))
        repeating = rounds > rule.boot_downs + 1

        summary = f"{outage.node} lost {len(outage.downs)} of its {outage.total} links together"
        if repeating:
            summary += f", {rounds} times"
        if outage.is_down and elapsed:
            summary += f", and has been down for {duration_text(elapsed)}"
        rack = wiring.nodes[node].rack
        where = outage.node + (f" (rack {rack})" if rack else "")
        if not is_host:
            cause = "The switch restarted, failed or lost power."
            action = f"Check the power and the log of {where}."
        elif matters or repeating:
            cause = "The host crashed, rebooted or lost power."
            action = f"Check the console and the log of {where}."
        else:
            cause = "The host was rebooted or switched off."
            action = "None, if this was planned."

        links = tuple(sorted(outage.downs))
        harm = None
        if not is_host or step.placement.knows_jobs:
            lasted = Range.exactly(rule.longest_reboot)  # No restart fits in a retry budget.
            outages = (Outage(link, outage.after, outage.by, 1, lasted) for link in links)
            harm = Harm(
                links,
                since=outage.by if outage.is_down else None,
                capacity_lost=Range.exactly(outage.is_down),
                down=outage.is_down,
                outages=tuple(outages) if new and rounds else (),
            )
        return Finding(
            kind=Kind.NODE_DOWN,
            severity=Severity.WARNING if matters or repeating else Severity.INFO,
            subject=Subject("node", outage.node),
            ports=tuple(end for link in links for end in wiring.ends(link)),
            began_at=outage.by,
            summary=summary,
            cause=cause,
            action=action,
            evidence={"links_lost": len(links), "links": outage.total, "downs_per_link": rounds},
            harm=harm,
        )
