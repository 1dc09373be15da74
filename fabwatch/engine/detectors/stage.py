"""The second stage: runs every detector, and collects the findings."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

from fabwatch.engine.common.failures import StageFailures
from fabwatch.engine.common.port_arrays import Part
from fabwatch.engine.detectors.bad_readings import BadReadingsDetector
from fabwatch.engine.detectors.ber_drift import BerDriftDetector
from fabwatch.engine.detectors.congestion import CongestionDetector
from fabwatch.engine.detectors.degraded import DegradedDetector
from fabwatch.engine.detectors.device_faults import DeviceFaultDetector
from fabwatch.engine.detectors.flap import FlapDetector
from fabwatch.engine.detectors.gpu_fabric import GpuFabricDetector
from fabwatch.engine.detectors.idle_rail import IdleRailDetector
from fabwatch.engine.detectors.imbalance import ImbalanceDetector
from fabwatch.engine.detectors.link_down import LinkDownDetector, VanishedDetector
from fabwatch.engine.detectors.link_errors import LinkErrorsDetector
from fabwatch.engine.detectors.load_samples import LoadSamples
from fabwatch.engine.detectors.master_changes import MasterChanges
from fabwatch.engine.detectors.miswired import MiswiredDetector
from fabwatch.engine.detectors.node_down import NodeDownDetector
from fabwatch.engine.detectors.optics import OpticsDetector
from fabwatch.engine.detectors.outlier import OutlierDetector
from fabwatch.engine.detectors.packet_loss.detector import PacketLossDetector
from fabwatch.engine.detectors.rates.detector import RatesDetector
from fabwatch.engine.detectors.routing.detector import RoutingDetector
from fabwatch.engine.detectors.signals import SignalsDetector
from fabwatch.engine.detectors.source_down import SelfHealthDetector, SourceDownDetector
from fabwatch.engine.detectors.subnet_manager import SubnetManagerDetector
from fabwatch.engine.step import Detector, Step
from fabwatch.model.event_log import LogEntry
from fabwatch.model.finding import Finding
from fabwatch.model.rules import Rules
from fabwatch.model.subnet import Subnet
from fabwatch.util.arrays import Doubles, Floats

# Only these run in an early step. The others count samples or steps, and so wait for a sweep.
_EARLY = frozenset({"node_down", "link_down", "routing", "flap", "own_trouble"})


class Detected(NamedTuple):
    findings: list[Finding]
    stall: Floats | None
    log_ber_baseline: Doubles | None
    subnets: tuple[Subnet, ...]
    log_entries: Sequence[LogEntry]


class DetectStage(Part):
    def __init__(
        self, rules: Rules, failures: StageFailures, extra: Mapping[str, Detector]
    ) -> None:
        self._rules, self._failures = rules, failures
        self._master_changes = MasterChanges()
        # The snapshot shows some of the state of these three.
        self._subnet_manager = SubnetManagerDetector(rules)
        self._ber_drift = BerDriftDetector()
        self._congestion = CongestionDetector(rules)
        self.routing, self.degraded = RoutingDetector(rules), DegradedDetector(rules)
        loads = LoadSamples()
        # To add a detector, add a row. They run in this order, and each sees the findings of
        # those above it. Checkpoints store the names, so do not change them.
        self.detectors: dict[str, Detector] = {
            "node_down": NodeDownDetector(rules),
            "link_down": LinkDownDetector(),
            "vanished": VanishedDetector(rules),
            "subnet_manager": self._subnet_manager,
            "routing": self.routing,
            "flap": FlapDetector(rules),
            "degraded": self.degraded,
            "gpu_fabric": GpuFabricDetector(),
            "optics": OpticsDetector(),
            "device_faults": DeviceFaultDetector(rules),
            "link_errors": LinkErrorsDetector(),
            "ber_drift": self._ber_drift,
            "signals": SignalsDetector(rules),
            "congestion": self._congestion,
            "miswired": MiswiredDetector(rules),
            "rates": RatesDetector(rules),
            "packet_loss": PacketLossDetector(rules),
            "imbalance": ImbalanceDetector(rules, loads),
            "idle_rail": IdleRailDetector(rules, loads),
            "outlier": OutlierDetector(rules),
            "source_down": SourceDownDetector(rules),
            "bad_readings": BadReadingsDetector(rules),
            "own_trouble": SelfHealthDetector(rules),
            **extra,
        }

    def parts(self) -> dict[str, Part]:
        return {"failures": self._failures, "masters": self._master_changes, **self.detectors}

    def run(self, step: Step) -> Detected:
        is_early, oldest = step.is_early, step.now - self._rules.incident.forget_after
        for name, detector in self.detectors.items():
            if is_early and name not in _EARLY:
                found = self._failures.repeat(name)
            else:
                found = self._failures.detect(step.now, name, detector.update, step)
            for finding in found:
                if _is_monitored(step, finding, oldest):
                    step.findings.append(finding)
        subnets, congestion = self._subnet_manager.subnets, self._congestion
        changes = partial(self._master_changes.update, step, subnets)
        return Detected(
            findings=step.findings,
            stall=congestion.stall if congestion.size == len(step.wiring) else None,
            log_ber_baseline=self._ber_drift.baseline,
            subnets=subnets,
            log_entries=self._failures.run(step.now, "master changes", changes) or (),
        )


def _is_monitored(step: Step, finding: Finding, oldest: float) -> bool:
    """False for an excluded, replaced or vanished link, whose recovery could not be seen."""
    if step.readings.are_ignored(finding.ports):
        return False
    for port in finding.ports if finding.subject.type == "link" else ():
        if step.wiring.current.item(port) and step.readings.seen_since(port, oldest):
            return True
    return finding.subject.type != "link"
