"""Finds the ports that read as down while their counters, or the other end's, say otherwise."""

from collections.abc import Callable, Sequence

import numpy as np

from fabwatch.engine.ingest.claims.bounds import PER_DOWN
from fabwatch.engine.ingest.claims.gauges import Known
from fabwatch.engine.ingest.port_index import Selection, ports_at
from fabwatch.model.batch import Batch
from fabwatch.util.arrays import Bools, Floats, Indices, anywhere, which


def false_downs(
    known: Known,
    batches: Sequence[tuple[Batch, Selection]],
    was_away: Callable[[Indices], Bools],
    patience: int,
) -> dict[int, Bools]:
    """Return, by batch, the ports that have newly read as down and are not believed."""
    was_up, far, fell = known.latest("up"), known.wiring.far, {}
    for row, (batch, selection) in enumerate(batches):
        if "up" not in batch.gauges or not (rows := which(batch.gauges["up"] == 0)).size:
            continue
        if (rows := rows[was_up[ports_at(selection, rows)] == 1]).size:
            # A node that answers again after a silence may really have restarted.
            fell[row] = rows[~was_away(ports_at(selection, rows))]
    if not fell:
        return {}
    is_down, is_blank, found = was_up == 0, np.zeros(len(far), np.bool_), {}
    for row, rows in fell.items():
        batch, selection = batches[row]
        ports = ports_at(selection, rows)
        blank = _is_blank(known, batch, rows, ports, patience)
        is_blank[ports[blank]] = is_down[ports[~blank]] = True
    for row, rows in fell.items():
        ports = ports_at(batches[row][1], rows)
        # The sample in which a link really goes down has traffic too, but it also counts a down.
        flows = _gained(known, ("rx_bytes", "rx_packets"), ports) > 0
        flows &= _gained(known, tuple(PER_DOWN), ports) == 0
        false = (is_blank[ports] | flows) & ((far[ports] == ports) | ~is_down[far[ports]])
        if anywhere(false):
            found[row] = np.zeros(len(far), np.bool_)
            found[row][ports[false]] = True
    return found


def _is_blank(known: Known, batch: Batch, rows: Indices, ports: Indices, patience: int) -> Bools:
    """Whether traffic counters fell to 0, while the other end receives or has yet to say."""
    blank = np.zeros(len(ports), np.bool_)
    far = known.wiring.far[ports]
    received = np.where(far == ports, np.nan, _gained(known, ("rx_bytes", "rx_packets"), far))
    for name in batch.counters.keys() & ("tx_bytes", "tx_packets"):
        doubts = known.counters[name].check.peek(ports)
        waits = np.isnan(received) & (doubts["strikes"] < patience)
        is_zero = (batch.counters[name].raw[rows] == 0) & (doubts["before"] > 0)
        blank |= is_zero & ((received > 0) | waits)
    return blank


def _gained(known: Known, names: Sequence[str], ports: Indices) -> Floats:
    """The most that one of these counters gained in this step. It is NaN if none was read."""
    gained = np.full(len(ports), np.nan, np.float32)
    for name in known.counters.keys() & names:
        gained = np.fmax(gained, known.counters[name].delta[ports])
    return gained
