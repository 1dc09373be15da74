"""Prepares the tests of a step's batches: when they were really read, and what links can carry."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from fabwatch.engine.common.port_arrays import Part
from fabwatch.engine.ingest.bad_readings import BadReadings, BadReason
from fabwatch.engine.ingest.claims.bounds import bound_of
from fabwatch.engine.ingest.claims.check import UNLEARNT, Check
from fabwatch.engine.ingest.claims.gauges import Known
from fabwatch.engine.ingest.counters import CounterTrack
from fabwatch.engine.ingest.port_index import Selection, ports_at
from fabwatch.engine.ingest.refreshes import Dates, Refreshes, has_witness
from fabwatch.model.batch import Batch
from fabwatch.model.rules import Rules
from fabwatch.model.state_codec import StateCodec
from fabwatch.model.wiring import Wiring
from fabwatch.util.arrays import Bools, Floats, Indices, anywhere, largest, which
from fabwatch.util.identity import IdentityWatcher


class Screen(Part):
    def __init__(self, rules: Rules, interval: float, bad: BadReadings) -> None:
        self._rules, self._rule, self._interval, self._bad = (
            rules,
            rules.bad_readings,
            interval,
            bad,
        )
        self._refreshes: dict[str, Refreshes] = {}  # By source.
        self._speeds, self._fastest = IdentityWatcher(), 0.0
        self.bit_rate: Floats = np.zeros(0, np.float32)  # The most that each port could carry.

    def sync_state(self, codec: StateCodec) -> None:
        longest = self._rule.longest_refresh
        codec.parts("refreshes", str, self._refreshes, lambda _: Refreshes(longest))

    def erase(self, ports: Indices) -> None:
        for refreshes in self._refreshes.values():
            refreshes.erase(ports)

    def begin_step(
        self, wiring: Wiring, speeds: Floats, tracks: Mapping[str, CounterTrack]
    ) -> None:
        """Bound each port by the fabric's fastest link, since its own speed may be out of date."""
        if self._speeds.changed(wiring, speeds):
            gbps = np.fmax(np.fmax(speeds, speeds[wiring.far]), wiring.planned_gbps)
            fastest = max(np.fmax.reduce(gbps, initial=0), self._rules.link_errors.assumed_gbps)
            gbps = np.where(np.isnan(gbps), max(self._rule.fastest_gbps, fastest), fastest)
            self._fastest, self.bit_rate = float(fastest) * 1e9, (gbps * 1e9).astype(np.float32)
            for track in tracks.values():
                track.check.bit_rate = self._fastest
            for refreshes in self._refreshes.values():
                refreshes.fit(len(wiring))

    def new_check(self, name: str) -> Check:
        check = Check(bound_of(name, self._rule), self._rule.time_error)
        check.bit_rate = self._fastest
        return check

    def with_true_clock(self, now: float, wiring: Wiring, batch: Batch, rows: Selection) -> Batch:
        """Date readings as of now if their clock is ahead or went back, or they would be lost."""
        if batch.source.final:
            return batch
        refreshes = self._refreshes.get(batch.source.name) if has_witness(batch) else None
        wrong = refreshes.gone_back(batch, rows, wiring.node_of) if refreshes else None
        limit = now + self._interval + self._rule.time_error
        if (largest(batch.time) if isinstance(batch.time, np.ndarray) else batch.time) > limit:
            ahead = np.broadcast_to(batch.time, len(batch.ports)) > limit
            wrong = ahead if wrong is None else wrong | ahead
        if wrong is None or not anywhere(wrong):
            return batch
        self._bad.add(batch.source.name, BadReason.CLOCK, "the clock", ports_at(rows, which(wrong)))
        return replace(batch, time=np.where(wrong, now, batch.time))

    def frozen_rows(
        self,
        known: Known,
        batch: Batch,
        rows: Selection,
        stuck: Bools,
        receiving: Bools,
        should_have_traffic: bool,
    ) -> Bools | None:
        """Return the rows that repeat old values, as FEC, the other end or a job shows."""
        wiring, refreshes = known.wiring, self._refreshes[batch.source.name]
        ports, up = ports_at(rows, which(stuck)), known.latest("up")
        is_live = receiving[wiring.far[ports]] & (wiring.peer[ports] >= 0)
        if "corrected_bits" in batch.counters and (fec := known.counters.get("corrected_bits")):
            is_live |= fec.check.usually_moves(ports) & (fec.check.usual_bits[ports] != UNLEARNT)
        moved_at = refreshes.moved_at
        if should_have_traffic and largest(moved_at[rows]) == largest(moved_at[ports]):
            is_live |= not _modules_moved(known, batch, rows)
        is_live &= (up[ports] != 0) & (up[wiring.far[ports]] != 0)
        if anywhere(is_live):  # All of a node's links stand still, and most of them should not.
            nodes, is_up = wiring.node_of[rows], (up[rows] != 0) & (up[wiring.far[rows]] != 0)
            live = np.bincount(nodes[stuck], is_live, len(wiring.nodes))
            moving, links = (np.bincount(nodes, x, len(live)) for x in (is_up & ~stuck, is_up))
            is_frozen = (moving == 0) & (live > np.maximum(links / 2, 1))
            refreshes.frozen[ports] |= is_frozen[nodes[stuck]]
        return refreshes.frozen[rows] if anywhere(refreshes.frozen[ports]) else None

    def dates(self, batch: Batch, rows: Selection) -> Dates:
        if batch.source.final or not has_witness(batch):
            return Dates()
        if not (refreshes := self._refreshes.get(batch.source.name)):
            refreshes = self._refreshes[batch.source.name] = Refreshes(self._rule.longest_refresh)
            refreshes.fit(len(self.bit_rate))
        return refreshes.add(batch, rows, self._fastest)


def _modules_moved(known: Known, batch: Batch, rows: Selection) -> bool:
    """Whether heat or light has changed anywhere, as it does all the time on a live source."""
    names = batch.gauges.keys() & ("temperature_celsius", "rx_power_dbm", "tx_power_dbm")
    return any(anywhere(abs(batch.gauges[x] - known.latest(x)[rows]) > 0) for x in names)
