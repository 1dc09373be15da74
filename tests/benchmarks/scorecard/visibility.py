"""Works out which links a run's sources read, and which faults those readings can show."""

from collections import defaultdict

import numpy as np

from fabwatch.emulator.counters import ports_with
from fabwatch.model.catalogue import COUNTERS

_PAUSES = ("tx_stall_seconds", "tx_pause_seconds", "rx_pause_frames", "tx_pause_frames")


class Visibility:
    def __init__(self, drawn, fabric, sources):
        self._reads = defaultdict(lambda: np.zeros(len(fabric.wiring), np.bool_))
        self.links = {row // 2 for source in sources for row in source.rows.tolist()}
        for source in sources:
            for name in source.type.gauges:
                self._reads[name][source.rows] = True
            for name in source.type.counters.keys() & COUNTERS.keys():
                if drawn.scenario.pfc or name not in _PAUSES:
                    self._reads[name][source.rows] |= ports_with(fabric, name)[source.rows]
            if source.type.counters.get("tx_wait_ticks") == 64:
                self._reads["wide_wait_ticks"][source.rows] = True
        seen = any(source.type.sees_cabling for source in sources)
        self._inputs = {
            "plan": drawn.has_plan,
            "seen_cabling": seen,
            "cabling": seen or drawn.has_plan,
        }

    def reads(self, name, ports):
        return bool(self._reads[name][ports].any())

    def shows(self, case, ports):
        """Return whether any reading can show this sort of fault on these ports."""
        if not all(self._inputs[need] for need in case.needs):
            return False
        for name, end in case.shown_by:
            own, far = self._reads[name][ports], self._reads[name][ports ^ 1]
            if {"own": own, "far": far, "either": own | far, "both": own & far}[end].any():
                return True
        return False
