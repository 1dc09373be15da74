"""Excuses Ethernet's errors that are no loss, or that are one error counted many times."""

import numpy as np

from fabwatch.engine.common.port_arrays import PortArrays, column
from fabwatch.engine.ingest.counters import GAP_INTERVALS
from fabwatch.engine.ingest.readings import ErrorSample
from fabwatch.engine.step import Step
from fabwatch.util.arrays import NO_PORTS, anywhere, which

_SYMBOLS = 544  # In a codeword.
_ERRORS_PER_REPLAY = 100  # One replay can make up for a burst of bad frames, but not for a flood.


class EthernetErrors(PortArrays):
    # Counters that one event raises can arrive samples apart, since a sudden gain is held back.
    _replayed_at = column(np.float64, -np.inf)
    _replay_rate = column(np.float32, 0)  # Per second, in the latest sample that had any.
    _lone_codeword_at = column(np.float64, -np.inf)

    def __init__(self) -> None:
        super().__init__()
        self._replaying = self._lone = NO_PORTS

    def update(self, step: Step) -> None:
        readings, wiring = step.readings, step.wiring
        self._replaying = self._lone = NO_PORTS
        if not anywhere(wiring.is_ethernet):
            return
        self.fit(len(wiring))
        for track in filter(None, map(readings.sampled, ("link_replays", "rx_replays"))):
            ports = track.moved
            rate = track.delta[ports] / track.span[ports]
            for ends in (ports, wiring.far[ports]):
                is_set = self._replayed_at[ends] == step.now
                self._replay_rate[ends] = np.fmax(rate, self._replay_rate[ends] * is_set)
                self._replayed_at[ends] = step.now
        if lost := readings.sampled("uncorrected_codewords"):
            ports = lost.moved
            self._lone_codeword_at[ports] = np.where(lost.delta[ports] == 1, step.now, -np.inf)
        lately = GAP_INTERVALS * readings.spacing
        self._replaying = which(wiring.is_ethernet & (step.now - self._replayed_at <= lately))
        self._lone = which(wiring.is_ethernet & (step.now - self._lone_codeword_at <= lately))

    def without_excused(self, counter: str, sample: ErrorSample) -> ErrorSample:
        """Drop the errors that a link sends again, and count a lone codeword's symbols as one."""
        if not self._replaying.size and not self._lone.size:
            return sample
        errors, ports = sample.errors.copy(), self._replaying
        most = _ERRORS_PER_REPLAY * (_SYMBOLS if counter == "symbol_errors" else 1)
        errors[ports[errors[ports] <= most * self._replay_rate[ports] * sample.span[ports]]] = 0
        if counter == "symbol_errors":
            ports = self._lone[(errors[self._lone] > 0) & (errors[self._lone] <= _SYMBOLS)]
            errors[ports], self._lone_codeword_at[ports] = 1, -np.inf
        return sample._replace(errors=errors)
