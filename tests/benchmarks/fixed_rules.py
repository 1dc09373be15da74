"""Plain fixed thresholds, as other tools have them, for the scorecard to compare with."""

import numpy as np

from fabwatch.model.batch import MISSING

HOUR = 3600


class FixedRules:
    """Any down; down for 5 minutes; below full speed; 120 symbol errors an hour; raw BER over
    1e-5; over 70 C or under -4 dBm; and 1e6 wait ticks a second for 30 minutes."""

    def __init__(self, ports):
        self._last, self._held, self._since = {}, {}, {}
        self._errors = np.zeros(ports)
        self.alerts = []  # Time, kind and link. A link's repeats within an hour are one alert.

    def step(self, batch, interval):
        rise = {name: self._rise(name, batch) for name in batch.counters if "bin" not in name}
        gauges, up = batch.gauges, batch.gauges["up"] == 1
        self._errors = self._errors * np.exp(-interval / HOUR) + rise["symbol_errors"]
        waiting = (
            rise["tx_wait_ticks"] if "tx_wait_ticks" in rise else rise["tx_stall_seconds"] * 250
        )
        dim = up & (gauges["rx_power_dbm"] < -4)
        firing = {
            "flap": rise["link_downs"] > 0,
            "link_down": self._lasting("down", gauges["up"] == 0, 300, interval),
            "degraded": gauges["speed_gbps"] < 400,
            "link_errors": self._errors > 120,
            "ber_drift": rise["corrected_bits"] > 1e-5 * np.maximum(rise["rx_bits"], 1e9),
            "optics": dim | (gauges["temperature_celsius"] > 70),
            "congestion": self._lasting("wait", waiting > 1e6 * interval, 1800, interval),
        }
        for kind, ports in firing.items():
            links = ports[::2] | ports[1::2]
            last = self._since.setdefault(kind, np.full(len(links), -np.inf))
            new = np.flatnonzero(links & (batch.time - last > HOUR))
            self.alerts += [(batch.time, kind, link) for link in new.tolist()]
            last[links] = batch.time

    def _rise(self, name, batch):
        raw = batch.counters[name].raw
        last, self._last[name] = self._last.get(name, raw), raw
        return np.where((raw != MISSING) & (raw >= last), raw - last, 0).astype(float)

    def _lasting(self, name, holds, seconds, interval):
        self._held[name] = (self._held.get(name, 0) + interval) * holds
        return self._held[name] >= seconds
