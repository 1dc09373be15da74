"""The rig, over weeks in which its hosts are replaced."""

import numpy as np

from fabwatch.engine.engine import Engine
from fabwatch.model.topology import Link, Node, Role, Topology
from fabwatch.util.units import DAY, HOUR
from tests.support.rig import Rig, port

INTERVAL = 3 * HOUR


class Churning(Rig):
    def __init__(self, reuse=True, interval=INTERVAL, **overrides):
        self.reuse = reuse
        super().__init__(hosts=4, rails=2, interval=interval, plan=False, **overrides)
        self._equip(self.peer)

    def replace_host(self, old, new):
        for name in self.ports_of(old):
            far, fresh = self.peer.pop(name), name.replace(old, new)
            self.peer |= {far: fresh, fresh: far}
            self.details.pop(name, None)
            self.gauges[fresh], self.counters[fresh] = {"enabled": 1}, {"link_downs": 0}
            self.set_link(fresh, up=1, lanes=4, speed_gbps=400)
        self._equip(self.ports_of(new))
        return self

    def _equip(self, names):
        for name in names:
            self.set(name, raw_ber=1e-10, rx_power_dbm=-1, tx_power_dbm=0)
            self.rates[name] = {"tx_bytes": 1e10, "tx_stall_seconds": 0}
        nodes = sorted({port(name).node for name in self.peer})
        self.discovered = Topology(
            tuple(Node(x, Role.HOST if x[0] == "h" else Role.SWITCH) for x in nodes),
            tuple(Link(port(a), port(b)) for a, b in self.peer.items() if a < b),
        )

    def new_engine(self):
        return Engine(self.rules, self.interval, reuse_indices=self.reuse)

    def days(self, days):
        return self.step(round(days * DAY / self.interval))

    @property
    def indices(self):
        wiring = self.snapshot.wiring
        return {str(wiring.ports[x]): x for x in np.flatnonzero(wiring.current).tolist()}
