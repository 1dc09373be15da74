"""Compares the two ends of each link once a minute, and reports the links that lose packets."""

from collections.abc import Iterator

import numpy as np

from fabwatch.engine.common.port_arrays import Part
from fabwatch.engine.detectors.packet_loss.losses import Losses
from fabwatch.engine.ingest.counters import GAP_INTERVALS
from fabwatch.engine.step import Detector, Step
from fabwatch.model.finding import Finding, Severity, TrafficEffect
from fabwatch.model.kinds import Kind
from fabwatch.model.remedy import Verb, at_port
from fabwatch.model.rules import Rules
from fabwatch.util.arrays import anywhere, which
from fabwatch.util.units import rounded

_EXPLAINING = Kind.LINK_ERRORS, Kind.RETRAINING, Kind.REPLAYS, Kind.MISWIRED


class PacketLossDetector(Detector):
    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._losses = {unit: Losses(rules, unit) for unit in ("packets", "bytes")}
        self._compared_at = -np.inf

    def parts(self) -> dict[str, Part]:
        return {**self._losses}

    def update(self, step: Step) -> Iterator[Finding]:
        wiring, counters = step.wiring, step.readings.counters
        age = step.now - self._compared_at
        if is_due := not 0 <= age < self._rules.rates.window - step.interval / 2:
            self._compared_at = step.now
        left = wiring.peer >= 0 if is_due else None  # Bytes serve where packets are not counted.
        for unit, losses in self._losses.items():
            tx, rx, gaps = counters.get(f"tx_{unit}"), counters.get(f"rx_{unit}"), losses.gaps
            if not tx or not rx:
                continue
            known = None
            if left is not None and anywhere(left):
                known = left & ~np.isnan(tx.total) & ~np.isnan(rx.total).take(wiring.far)
                left, known = left & ~known, known if anywhere(known) else None
            if known is None and not gaps.size:
                continue
            gaps.fit(len(wiring))
            if step.renewed.size:
                renewed = np.concatenate([step.renewed, wiring.far[step.renewed]])
                gaps.forget(renewed)
                losses.forget(renewed)
            gaps.note_breaks(wiring.far, tx, rx)
            if known is not None:
                with np.errstate(invalid="ignore", divide="ignore"):  # At ports that are not due.
                    losses.add(step, gaps.compare(step, known, tx, rx))
                if losses.size:
                    losses.expire(step)
        return self._findings(step)

    def _findings(self, step: Step) -> Iterator[Finding]:
        found = [
            (losses.share.item(row), losses.port.item(row), row, losses)
            for losses in self._losses.values()
            for row in which(losses.reported).tolist()
        ]
        if not found:
            return
        warnings = (x for x in step.findings if x.severity is not Severity.INFO)
        told = {x.subject for x in warnings if x.kind in _EXPLAINING}
        shares = {port: share for share, port, _, _ in found}
        for _, port, row, losses in sorted(found, key=lambda each: -each[0]):
            if (subject := step.subject(port)) not in told:
                told.add(subject)
                yield self._finding(step, losses, row, shares.get(step.wiring.far.item(port)))

    def _finding(self, step: Step, losses: Losses, row: int, back: float | None) -> Finding:
        wiring, port, share = step.wiring, losses.port.item(row), losses.share.item(row)
        far, last, began = wiring.far.item(port), losses.last.item(row), losses.began.item(row)
        sender, receiver = str(wiring.ports[port]), str(wiring.ports[far])
        apart = max((last - began) / losses.rises.item(row), self._rules.rates.window)
        ongoing = step.now - last <= GAP_INTERVALS * apart
        other_way = f", and {back * 100:.2g} % the other way" if back else ""
        return Finding(
            kind=Kind.PACKET_LOSS,
            severity=Severity.WARNING,
            subject=step.subject(port),
            ports=wiring.ends(port),
            began_at=began,
            summary=(
                f"{wiring.link_name(port)} loses {rounded(share * 100, 2):g} % of the packets from"
                f" {sender} to {receiver}{other_way}"
            ),
            cause=(
                f"{receiver} receives less than {sender} sends, and no error or discard counter"
                " accounts for it: a faulty module, cable or port."
            ),
            remedies=at_port(wiring, far, Verb.RESEAT_CABLE, Verb.MOVE_TO_SPARE_PORT),
            evidence={
                "counter": f"rx_{losses.gaps.unit}",
                "sender": sender,
                "receiver": receiver,
                "share_lost": rounded(share),
                "packets_lost": round(losses.missing.item(row)),
            },
            magnitude=share,
            harm=TrafficEffect(
                (wiring.link_of.item(port),),
                began if ongoing else None,
                error_ratio=share / (8 * self._rules.impact.packet_bytes),
            ),
            last_seen_at=last,
        )
