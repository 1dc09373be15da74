"""Which ports each source should report, and for how long it has left one out."""

import math
from collections import Counter

import numpy as np

from fabwatch.engine.common.port_arrays import PortArrays, column
from fabwatch.engine.ingest.port_index import Selection
from fabwatch.model.batch import Batch
from fabwatch.model.state_codec import StateCodec
from fabwatch.model.topology import Tier
from fabwatch.model.wiring import NO_PEER, Wiring
from fabwatch.util.arrays import Bools, Floats, Indices, anywhere, largest, which

# A source with none of these visits ports in turn, so its silence says nothing.
_POLLED = frozenset({"tx_bytes", "rx_bytes", "link_downs", "link_transitions", "link_replays"})
_FALSE_ALARM_RATE = 1e-9  # That random losses make a given port look gone.
_MIN_MISSES = 2
_MANY_NODES = 3  # More than the two ends of a link.
_REMEMBERED_SWEEPS = 200
_DECAY = 0.7  # Each sweep.
_RECENT_SAMPLES = 5
_LATE = 1.5  # Of a port's usual spacing.


class Presence(PortArrays):
    """Counts missed samples, but only while other ports of the same node answer."""

    reader = column(np.uint32, 0)  # The source that last gave its counters.
    misses = column(np.uint32, 0)  # In a row.
    missed_at = column(np.float64, -np.inf)
    missing_for = column(np.float32, 0)  # Seconds, without those in which nothing could be seen.

    def __init__(self) -> None:
        super().__init__()
        # By source: how many samples it gave, and how many gaps ended with the port coming back.
        self._sample_counts: dict[int, tuple[int, int]] = {}
        self._recent_loss_rate: dict[int, float] = {}  # A decaying peak, as losses come in bursts.

    def sync_state(self, codec: StateCodec) -> None:
        super().sync_state(codec)
        self._sample_counts = codec.pairs("record", int, tuple[int, int], self._sample_counts)

    def misses_needed(self, source: int, limit: int) -> int:
        """How many misses in a row this source's random losses cannot explain."""
        samples, gaps = self._sample_counts.get(source, (0, 0))
        if not (rate := max(gaps / (samples + 1), self._recent_loss_rate.get(source, 0))):
            return _MIN_MISSES
        needed = math.ceil(math.log(_FALSE_ALARM_RATE) / math.log(rate))
        return max(_MIN_MISSES, min(needed, limit))

    def add(
        self,
        wiring: Wiring,
        batch: Batch,
        rows: Selection,
        source: int,
        answered: Bools,
        spacing: Floats,
        interval: float,
    ) -> None:
        """Count one batch. `answered` is by row, and `spacing` is each port's sampling period."""
        count = int(np.count_nonzero(answered))
        if not count or _POLLED.isdisjoint(batch.counters):
            return
        samples, gaps = self._sample_counts.get(source, (0, 0))
        if samples > _REMEMBERED_SWEEPS * self.size:  # A source can start to lose rows any day.
            samples, gaps = samples // 2, gaps // 2
        self._recent_loss_rate[source] = _DECAY * self._recent_loss_rate.get(source, 0)
        self._sample_counts[source], has_misses = (samples + count, gaps), largest(self.misses)
        if count == self.size and not has_misses:
            self.reader.fill(source)
            return
        fresh = np.zeros(self.size, np.bool_)
        fresh[rows] = answered
        listed = fresh.copy()
        if (up := batch.gauges.get("up")) is not None:
            listed[rows] |= ~np.isnan(up)
        if has_misses:
            self._end_gaps(wiring, source, fresh, listed)
        is_own = self.reader == source
        self.reader[which(fresh & ~is_own)] = source
        absent = is_own & ~listed
        if anywhere(absent):
            missed = self._left_out(wiring, absent, listed, fresh)
            now = float(np.broadcast_to(batch.time, answered.shape)[answered].max())
            most = _LATE * np.maximum(spacing[missed], interval)
            elapsed = np.clip(now - self.missed_at[missed], 0, most)
            self.missing_for[missed] += np.where(self.misses[missed] > 0, elapsed, 0)
            self.misses[missed] += 1
            self.missed_at[missed] = now
            # Ports of many nodes do not vanish at once, so these are losses before they end.
            # They fade with each port's own samples, since a source may be polled far more often.
            samples_ago = self.missing_for[missed] / most * _LATE
            is_new = samples_ago < _RECENT_SAMPLES
            if len(set(wiring.node_of[missed[is_new]].tolist())) >= _MANY_NODES:
                rate = float((_DECAY ** samples_ago[is_new]).sum() / (count + is_new.sum()))
                self._recent_loss_rate[source] = max(self._recent_loss_rate[source], rate)

    def _end_gaps(self, wiring: Wiring, source: int, fresh: Bools, listed: Bools) -> None:
        missing = which(self.misses > 0)
        # A gap is the loss of the source that left the port out, whichever ends it.
        for reader, more in Counter(self.reader[missing[fresh[missing]]].tolist()).items():
            samples, gaps = self._sample_counts.get(reader, (0, 0))
            self._sample_counts[reader] = samples, gaps + more
            recent = self._recent_loss_rate.get(reader, 0)
            read = int(np.count_nonzero(fresh if reader == source else self.reader == reader))
            self._recent_loss_rate[reader] = max(recent, more / (read + 1))
        is_shown = listed[wiring.far[missing]] & (self.reader[missing] == source)
        self.restart(missing[listed[missing] | is_shown])

    def restart(self, ports: Indices) -> None:
        self.misses[ports], self.missing_for[ports] = 0, 0

    def _left_out(self, wiring: Wiring, absent: Bools, listed: Bools, fresh: Bools) -> Indices:
        """Return the absent ports that a dead node or a failed tool does not explain."""
        # Cables, PCIe links and NVLinks come from different tools, each of which can fail alone.
        nvlink = wiring.inside_host & wiring.has_tier[Tier.SCALE_UP]
        family = 3 * wiring.node_of + wiring.inside_host + nvlink
        answers = np.zeros(3 * len(wiring.nodes), np.bool_)
        answers[family[fresh]] = True
        ports = which(absent & answers[family] & ~listed[wiring.far])
        if not ports.size:
            return ports
        far = wiring.far[ports]
        # Count each node's cables that this source reads at the other end, and those that it lists.
        far_node, nodes = wiring.node_of[wiring.far], len(wiring.nodes)
        cabled = wiring.peer != NO_PEER
        read = np.bincount(far_node[cabled & (absent | listed)], minlength=nodes)[far_node[ports]]
        left = np.bincount(far_node[cabled & listed], minlength=nodes)[far_node[ports]]
        is_silent = np.where(absent[far], ~answers[family[far]], wiring.on_host[far] & (left == 0))
        far_node_is_away = cabled[ports] & is_silent & (read > 1)
        left_out: Indices = ports[~far_node_is_away]
        return left_out
