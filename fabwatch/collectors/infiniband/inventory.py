"""The fabric's cabling, built up from scans that may each be partial."""

import numpy as np

from fabwatch.collectors.infiniband.reader import Targets
from fabwatch.formats.ib_names import Namer
from fabwatch.formats.ibnetdiscover import Discovery, End


class Inventory:
    """A scan omits a link that is down and a node that timed out, so absence proves nothing.

    A cable is dropped when one of its ends is seen cabled elsewhere, or after a long absence.
    """

    def __init__(self, namer: Namer, forget_after: float) -> None:
        self._namer, self._forget_after = namer, forget_after
        self._known = Discovery()
        self._seen_at: dict[End, float] = {}
        self._targets: Targets | None = None

    def merge(self, scan: Discovery, now: float) -> Targets:
        """Return the same object as before unless something has changed."""
        old = self._known
        self._seen_at |= dict.fromkeys(scan.cables, now)
        kept = {
            end: cable
            for end, cable in old.cables.items()
            if end not in scan.cables
            and cable.far not in scan.cables
            and now - self._seen_at[end] < self._forget_after
        }
        # Rates are left to the port queries: here they would make every retraining a change.
        cables = {
            end: cable._replace(lanes=None, speed_gbps=None)
            for end, cable in sorted((kept | scan.cables).items())
        }
        guids = {guid for guid, _ in cables}
        taken = set(scan.lids.values())  # An absent node's address may have been given away.
        lids = {end: lid for end, lid in old.lids.items() if lid not in taken} | scan.lids
        known = Discovery(
            {guid: each for guid, each in (old.devices | scan.devices).items() if guid in guids},
            cables,
            {end: lid for end, lid in lids.items() if end[0] in guids},
            {
                end: each
                for end, each in (old.port_guids | scan.port_guids).items()
                if end in cables
            },
        )
        self._seen_at = {end: self._seen_at[end] for end in cables}
        if self._targets is None or known != old:
            self._known, self._targets = known, self._address(known)
        return self._targets

    def _address(self, known: Discovery) -> Targets:
        topology, ports = self._namer.name(known)
        row = {end: index for index, end in enumerate(ports)}
        return Targets(
            topology,
            tuple(ports.values()),
            lids=np.array([known.lid(end) for end in ports], np.intp),
            numbers=np.array([number for _, number in ports], np.intp),
            far=np.array([row[known.cables[end].far] for end in ports], np.intp),
            on_switch=np.array([known.devices[guid].is_switch for guid, _ in ports], np.bool_),
            port_guids=tuple(known.port_guids.get(end, end[0]) for end in ports),
        )
