"""Serves the real routes, read-only and on loopback, over a snapshot that the test chooses."""

import asyncio
import json
import threading
import time
from contextlib import AsyncExitStack
from types import SimpleNamespace
from unittest.mock import AsyncMock
from urllib.parse import urlencode

from fabwatch.analytics.worker import Worker
from fabwatch.engine.engine import Engine
from fabwatch.model.action_settings import ActionsSettings
from fabwatch.model.address import Address
from fabwatch.model.batch import Batch, Row, SourceInfo
from fabwatch.model.snapshot import DaemonHealth, Inputs
from fabwatch.store.database import Database
from fabwatch.store.history.history import History
from fabwatch.store.history.settings import HistorySettings
from fabwatch.store.records import Records
from fabwatch.web.access import Access, AccessSettings
from fabwatch.web.published import Published
from fabwatch.web.server import serve
from fabwatch_exporters.metrics.exposition import MetricsSettings
from tests.support.processes import free_port, get
from tests.support.rig import START, rules

_WORKER = Worker()  # It keeps no state, and takes seconds to start, so all stages share it.


class Stage:
    """With `locked`, reads need the token, as they do beyond loopback."""

    def __init__(self, folder, snapshot, locked=False):
        self.health, self.late = DaemonHealth("1", "default", 60, 0.1), 0
        self.published = Published(MetricsSettings(), rules(), snapshot, lambda: self.health)
        self.published.ready, self.published.swept_at = True, time.monotonic()
        self.published.worker = SimpleNamespace(call=_WORKER.call, close=lambda: None)
        self.published.update(snapshot)
        self.access = Access(AccessSettings(), Address("127.0.0.1", 0), folder)
        self.access.guards_reads = locked
        self._database = Database(folder)
        self.records = Records(self._database)
        self.actions = SimpleNamespace(
            settings=ActionsSettings(),
            actuator_names=[],
            page=self.records.actions.page,
            isolated=AsyncMock(return_value=[]),
        )
        self.history = History(folder / "history", HistorySettings(budget=0))
        self._loop, self._stack = asyncio.new_event_loop(), AsyncExitStack()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._address = Address("127.0.0.1", free_port())  # It must be free after a stop too.

    def __enter__(self):
        self._thread.start()
        self.start()
        return self

    def __exit__(self, *failure):
        self.stop()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        self._database.close()

    def start(self):
        serving = serve(self.published, self, self.actions, self.access, self._address)
        self._address = self._run(self._stack.enter_async_context(serving))
        self.url = f"http://{self._address}"

    def stop(self):
        self._run(self._stack.aclose())

    def now(self):
        return self.published.snapshot.time + self.late

    def store(self, snapshot, events):
        self.records.put(snapshot.time, self.records.rows_for(snapshot, events))
        self._run(self._database.commit())

    def ask(self, path, **parameters):
        status, body = get(f"{self.url}/api/v1/{path}?{urlencode(parameters)}")
        return status, json.loads(body)

    def _run(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()


def snapshot_of(topology, down=()):
    """Return a snapshot after ten minutes in which the links at these positions were down."""
    engine, dead = Engine(rules(), 300), set(down)
    rows = [
        Row(port, gauges={"up": place not in dead})
        for place, link in enumerate(topology.links)
        for port in link[:2]
    ]
    for now in (START, START + 300, START + 600):
        batch = Batch.from_rows(SourceInfo("stage"), now, rows)
        snapshot, _ = engine.step(now, [batch], Inputs(topology))
    return snapshot
