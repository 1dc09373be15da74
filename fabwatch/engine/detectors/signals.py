"""Fills `Step.signals` for the detectors that follow. It reports nothing itself."""

from fabwatch.engine.common.port_arrays import Part
from fabwatch.engine.common.signals import PacketRates, Signal
from fabwatch.engine.step import Detector, Step
from fabwatch.model.finding import Finding
from fabwatch.model.rules import Rules

# By counter: the packets that it is a share of, on a switch and on a host.
_SIGNALS = {
    "rx_pause_frames": (),
    "tx_pause_frames": (),
    "ecn_marks": ("tx", "rx"),  # A switch counts those that it marks, and a host those that come.
    "cnp_sent": ("rx", "rx"),
}


class SignalsDetector(Detector):
    def __init__(self, rules: Rules) -> None:
        self._packets = {each: PacketRates(rules, each) for each in ("tx", "rx")}
        self._signals = {
            name: Signal(*map(self._packets.get, per)) for name, per in _SIGNALS.items()
        }

    def parts(self) -> dict[str, Part]:
        return {**self._packets, **self._signals}

    def update(self, step: Step) -> tuple[Finding, ...]:
        for name, signal in self._signals.items():
            if track := step.readings.counters.get(name):
                signal.update(step.now, step.readings, track)
                step.signals[name] = signal
        for direction in {each for name in step.signals for each in _SIGNALS[name]}:
            self._packets[direction].update(step.now, step.readings)
        return ()
