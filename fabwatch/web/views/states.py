"""Links' states, which links are being read, and the gaps in monitoring."""

import numpy as np

from fabwatch.model.api import LinkState
from fabwatch.model.snapshot import Snapshot
from fabwatch.model.source_health import SourceState
from fabwatch.util.arrays import Bools, Floats
from fabwatch.util.units import list_some, plural


def link_state(snapshot: Snapshot, port: int) -> LinkState:
    """Judge a link by both ends, since one may be up while the other is not Active."""
    wiring, gauges = snapshot.wiring, snapshot.gauges
    link, ends = int(wiring.link_of[port]), [port, int(wiring.far[port])]
    up, enabled, active = (
        np.fmin.reduce(gauges[name][ends]) if name in gauges else np.nan
        for name in ("up", "enabled", "active")
    )
    if enabled == 0:
        return "shut down"
    if link in snapshot.inactive_links or (up == 1 and active == 0):
        return "not active"
    if up == 0 or link in snapshot.down_links:
        return "down"
    is_fresh = up == 1 and any(
        gauges["up"][x] == 1 and x not in snapshot.silent_ports for x in ends
    )
    return "up" if is_fresh else "unknown"


def is_read(snapshot: Snapshot) -> Bools:
    """Return, for each port, whether a source reports either end's state or link downs now."""
    read = _has_readings(snapshot, slice(None))
    read[snapshot.unseen_ports] = False
    either: Bools = read | read[snapshot.wiring.far]
    return either


def is_link_read(snapshot: Snapshot, port: int) -> bool:
    """`is_read`, for one link."""
    seen = [end for end in snapshot.wiring.ends(port) if end not in snapshot.unseen_ports]
    return any(_has_readings(snapshot, slice(end, end + 1)).item() for end in seen)


def _has_readings(snapshot: Snapshot, ports: slice) -> Bools:
    working = snapshot.working_gbps[ports] > 0
    read = np.zeros_like(working)
    for column in snapshot.totals.values():
        read |= ~np.isnan(column[ports])
    read &= working
    if (up := snapshot.gauges.get("up")) is not None:
        read |= ~np.isnan(up[ports])
    return read


def measures(snapshot: Snapshot) -> dict[str, Floats | None]:
    """Return load, stall and raw BER, without stale values of links that are no longer read."""
    columns = {
        "load": snapshot.load,
        "stall": snapshot.stall,
        "raw_ber": snapshot.gauges.get("raw_ber"),
    }
    if "up" not in snapshot.gauges:  # Then no link's state is seen, though these may be fresh.
        return columns
    read, unknown = is_read(snapshot), np.float32(np.nan)
    return {
        x: None if each is None else np.where(read, each, unknown) for x, each in columns.items()
    }


def monitoring_gaps(snapshot: Snapshot) -> list[str]:
    """List the reasons why having no incident does not prove that all is well."""
    findings = (each for incident in snapshot.incidents for each in incident.findings)
    filed = {port for each in findings for port in (*each.ports, *each.affected_ports)}
    ignored = set(snapshot.ignored_links)
    down = set(snapshot.down_links) - filed - ignored
    inactive = down.intersection(snapshot.inactive_links)
    counts = {
        "not being read": len(set(snapshot.unseen_links) - ignored),
        "down": len(down - inactive),
        "not active": len(inactive),
    }
    gaps = [f"{plural(count, 'link')} {text}" for text, count in counts.items() if count]
    gaps += [f"{x.name} is {x.state}" for x in snapshot.sources if x.state is not SourceState.UP]
    if any(subnet.source and not subnet.is_sound for subnet in snapshot.subnets):
        gaps.append("the subnet is not known to have one master")
    if snapshot.failed_parts:
        gaps.append(f"part of fabwatch is failing ({list_some(list(snapshot.failed_parts))})")
    return gaps
