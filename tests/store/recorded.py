"""The rig, with history."""

import numpy as np

from fabwatch.store.history.history import History
from fabwatch.store.history.settings import HistorySettings
from tests.support.rig import START, Rig, port

NIC, OTHER = "h1:mlx5_0", "h2:mlx5_0"


class Recorded(Rig):
    def __init__(self, folder, interval=60, **settings):
        super().__init__(hosts=2, rails=1, interval=interval)
        self.folder = folder
        self.history = History(folder, HistorySettings(**settings))

    def step(self, count=1, each=None):
        for _ in range(count):
            super().step(1, each)
            self.history.offer(self.snapshot, wait=True)
        return self

    def reopen(self, **settings):
        self.chart()  # It waits for the last snapshot, however busy the machine is.
        self.history.close()
        self.history = History(self.folder, HistorySettings(**settings))
        return self

    def chart(self, name=NIC, start=START, end=None, points=600):
        return self.history.series([port(name)], start, self.now if end is None else end, points)[0]

    @property
    def files(self):
        return sorted(self.folder.glob("*.parquet"))


def known(chart, name):
    return [value for value in chart["values"][name] if value is not None]


def total(chart, name):
    return np.nansum(np.array(chart["values"][name][1:], float) * np.diff(chart["time"]))
