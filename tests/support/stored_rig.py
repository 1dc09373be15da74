"""A rig whose every step is stored, as the daemon stores it."""

import asyncio

from fabwatch.store.database import Database
from fabwatch.store.records import Records
from tests.support.rig import Rig


class StoredRig(Rig):
    def __init__(self, folder, **settings):
        super().__init__(**settings)
        self._folder = folder
        self._open()

    def _open(self):
        self.database = Database(self._folder)
        self.records = Records(self.database)

    def step(self, count=1, each=None):
        for _ in range(count):
            known = len(self.events)
            super().step(1, each)
            self.records.put(self.now, self.records.rows_for(self.snapshot, self.events[known:]))
            asyncio.run(self.database.commit())
        return self

    def restart(self, after=0):
        self.database.close()
        self._open()
        super().restart()
        self.now += after
        return self
