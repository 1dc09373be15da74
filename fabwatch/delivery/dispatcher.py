"""Routes alerts to the receivers. Each has its own router, outbox and sending task."""

import asyncio
import contextlib
import logging
import time
import uuid
from collections.abc import AsyncIterator, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import aiohttp

from fabwatch.delivery.outbox import Outbox
from fabwatch.delivery.owners import OwnerNotices
from fabwatch.delivery.queues import Queues, Receivers
from fabwatch.delivery.selection import Selection
from fabwatch.model.actions import Action
from fabwatch.model.alert import Alert, AlertType
from fabwatch.model.controls import Remark, Silence
from fabwatch.model.finding import Severity
from fabwatch.model.incident import Event, EventType, Incident, IncidentJson
from fabwatch.model.place import place_labels
from fabwatch.model.snapshot import ReceiverHealth, Snapshot
from fabwatch.model.state_codec import encode
from fabwatch.model.wording import action_rows, breaker_rows
from fabwatch.runtime.failures import Failures
from fabwatch.store.database import Database
from fabwatch.util.errors import FabwatchError
from fabwatch.util.tasks import in_thread, yielding
from fabwatch.util.units import iso_time, list_some, plural
from fabwatch_exporters.receivers.base import Receiver, ReceiverSettings

_FLUSH_TIMEOUT, _CANCEL_AGAIN = 1.5, 0.5  # Seconds.
_MAX_LISTED = 20

Notes = Mapping[int, tuple[Remark, ...]]  # By incident.

log = logging.getLogger(__name__)


class Dispatcher:
    def __init__(self, database: Database) -> None:
        self._database, self._fabric, self._page = database, "", ""
        self._queues = Queues(database)
        self._routers: dict[str, Router] = {}  # By the key of its queue.
        self._senders: list[asyncio.Task[None]] = []
        self.able: Collection[str] = ()  # The verbs that some actuator has.

    @property
    def health(self) -> tuple[ReceiverHealth, ...]:
        return tuple(router.outbox.health for router in self._routers.values())

    async def start(self, receivers: Receivers, fabric: str, page: str) -> None:
        """Start sending, or change the receivers. Each one that stays keeps its queue."""
        keys, routers = self._queues.assign(receivers), {}
        for name, (_, receiver) in receivers.items():
            key = keys[name]
            known = self._routers.get(key)
            routers[key] = known or await in_thread(Router, key, receiver, self._database)
        await self._stop_sending()
        for name, (settings, receiver) in receivers.items():
            routers[keys[name]].configure(name, settings, receiver)
        self._fabric, self._page, self._routers = fabric, page, routers
        self._senders = [asyncio.create_task(_send(x.outbox)) for x in routers.values()]

    async def route(
        self,
        snapshot: Snapshot,
        events: Sequence[Event],
        notes: Notes,
        ended_windows: Sequence[Silence],
    ) -> None:
        factory = AlertFactory(self._fabric, self._page, snapshot, events, notes, self.able)
        for router in self._routers.values():
            await router.route(factory, ended_windows)

    def route_change(self, snapshot: Snapshot, incident: Incident, notes: Notes) -> None:
        """Route the one incident that has changed since the last call of `route`."""
        factory = AlertFactory(self._fabric, self._page, snapshot, (), notes, self.able)
        for router in self._routers.values():
            router.route_change(factory, incident)

    def announce(
        self, now: float, snapshot: Snapshot, text: tuple[str, ...], action: Action | None
    ) -> None:
        known = (*snapshot.incidents, *snapshot.resolved) if action else ()
        incident = next((x for x in known if action and x.id == action.incident), None)
        alert = Alert(
            uuid.uuid4().hex,
            AlertType.REPORT,
            now,
            self._fabric,
            incident.to_json() if incident else None,
            text,
            f"{self._page}/#/{f'incident/{incident.id}' if incident else 'actions'}",
            action=action.to_json() if action else None,
        )
        for router in self._routers.values():
            router.announce(snapshot, alert, action)

    def release(self) -> None:
        for router in self._routers.values():
            router.outbox.release()

    async def emptied(self) -> None:
        for router in self._routers.values():
            await router.outbox.empty.wait()

    async def stop(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_FLUSH_TIMEOUT):
                await self.emptied()
        await self._stop_sending()
        for health in (each for each in self.health if each.queued):
            unsent = plural(health.queued, "unsent alert")
            log.warning("%s: %s will be sent after the next start", health.name, unsent)

    async def _stop_sending(self) -> None:
        # Libraries use Python 3.11's `wait_for`, which can lose a cancellation.
        while running := [each for each in self._senders if not each.done()]:
            for sender in running:
                sender.cancel()
            await asyncio.wait(running, timeout=_CANCEL_AGAIN)


async def send_test(receiver: Receiver, fabric: str, page: str) -> None:
    """Send one test alert, or raise FabwatchError.

    The alert has the link and the lines of a real one, since a service may reject those. It has no
    incident, because a site's automation would act on that.
    """
    text = (
        "A test from fabwatch doctor",
        "Alerts will arrive here. There is nothing to do.",
        "Where: example:mlx5_0 (rack A1) ↔ example:1 (rack B7, panel 1/1), cable C-0000",
        "Cost: none, since this is a test.",
        "Action: Check that the link opens fabwatch's page. If not, set external_url.",
    )
    url = f"{page}/#/health"
    alert = Alert(uuid.uuid4().hex, AlertType.TEST, time.time(), fabric, None, text, url)
    async with _session(receiver) as session:
        await receiver.send(session, [alert])


async def _send(outbox: Outbox) -> None:
    async with _session(outbox.receiver) as session:
        await outbox.drain(session)


@contextlib.asynccontextmanager
async def _session(receiver: Receiver) -> AsyncIterator[aiohttp.ClientSession]:
    """Give a receiver its own connections, so that one that hangs cannot use up another's."""
    try:
        async with aiohttp.ClientSession() as session:
            yield session
    finally:
        with contextlib.suppress(FabwatchError):
            await receiver.close()


class _NotifiedState(NamedTuple):
    severity: Severity
    acknowledged: bool


class AlertFactory:
    """Builds one step's alerts for all receivers. `page` is the address of the daemon's page."""

    def __init__(
        self,
        fabric: str,
        page: str,
        snapshot: Snapshot,
        events: Sequence[Event],
        notes: Notes,
        able: Collection[str] = (),
    ) -> None:
        self.fabric, self._page, self.snapshot, self.events = fabric, page, snapshot, events
        self._notes, self._able = notes, able
        self._actions: dict[int | None, list[Action]] = {}
        for action in snapshot.current_actions:
            self._actions.setdefault(action.incident, []).append(action)
        self.unresolved = {incident.id: incident for incident in snapshot.incidents}
        self._made: dict[tuple[int, AlertType, Severity], tuple[str, IncidentJson]] = {}

    def ended(self, numbers: set[int]) -> dict[int, Incident]:
        known = (*self.snapshot.resolved, *(event.incident for event in self.events))
        return {incident.id: incident for incident in known if incident.id in numbers}

    def alert(
        self,
        kind: AlertType,
        incident: Incident,
        was: Severity | None,
        *text: str,
        is_repeat: bool = False,
    ) -> Alert:
        key = incident.id, kind, incident.severity
        event, document = self._made.get(key) or (uuid.uuid4().hex, incident.to_json())
        if not is_repeat:  # Thousands of those would pile up, and take long to free.
            self._made[key] = event, document
        url = f"{self._page}/#/incident/{incident.id}"
        now, notes = self.snapshot.time, self._notes.get(incident.id, ())
        actions = [action.to_json() for action in self._actions.get(incident.id, ())]
        rows = action_rows(document, actions, self._able)
        rows += breaker_rows(self.snapshot.breaker.reason) if rows else []
        about = document, text, url, was, notes
        place = place_labels(incident, self.snapshot.wiring)
        return Alert(event, kind, now, self.fabric, *about, action_rows=tuple(rows), place=place)

    def window_report(self, window: Silence) -> Alert:
        assert window.report
        lines = (*window.report.worse, *window.report.unchecked)
        title = f"Maintenance of {', '.join(window.nodes)} has ended: {window.report.verdict}"
        more = [f"And {len(lines) - _MAX_LISTED:,} more."] * (len(lines) > _MAX_LISTED)
        text, url = (title, *lines[:_MAX_LISTED], *more), f"{self._page}/#/silences"
        now = self.snapshot.time
        return Alert(uuid.uuid4().hex, AlertType.REPORT, now, self.fabric, None, text, url)


class Router:
    """Compares the incidents with what one receiver has been sent, and queues the difference."""

    def __init__(self, key: str, receiver: Receiver, database: Database) -> None:
        """Restore a receiver's queue and what it has been sent. This blocks on the database."""
        self.outbox, self._database = Outbox(key, receiver, database), database
        query = "SELECT incident, json_array(severity, acknowledged) FROM told WHERE receiver = ?"
        self._notified = dict(database.decoded_rows(_NotifiedState, query, key))
        self._held_as = f"{key}\nheld"  # Reports that wait for the hours to begin.
        query = "SELECT place, record FROM outbox WHERE receiver = ? ORDER BY place"
        self._held: dict[int, Alert] = dict(database.decoded_rows(Alert, query, self._held_as))
        self._owners = OwnerNotices(key, database)
        self._factory: AlertFactory | None = None
        self._failures = Failures()  # An alert that cannot be built is tried in the next step.
        self.outbox.firing = self._firing

    def configure(self, name: str, settings: ReceiverSettings, receiver: Receiver) -> None:
        """Set the filters and the receiver. Call this before the first `route`."""
        self._selection, self.outbox.receiver = Selection(settings), receiver
        self._settings, self.outbox.name = settings, name

    async def route(self, factory: AlertFactory, ended_windows: Sequence[Silence]) -> None:
        self._factory, snapshot, selection = factory, factory.snapshot, self._selection
        if self.outbox.receiver.is_for_owners:  # The filters and hours are for those on call.
            with self._failures.catch("writing to a job's owner"):
                for alert in self._owners.new(
                    factory.fabric, snapshot, self._settings.owner_address
                ):
                    self.outbox.put(alert)
            return
        if in_hours := selection.is_in_hours(snapshot.time):
            self._release_held()
        if over := self._notified.keys() - factory.unresolved.keys():
            ended = factory.ended(over)
            async for number in yielding(sorted(over)):
                with self._failures.catch(f"building the alert of incident {number}"):
                    if number in ended:
                        was = self._notified[number].severity
                        self._put(factory.alert(AlertType.RESOLVED, ended[number], was))
                    del self._notified[number]
                    self._database.remove("told", self._row_key(number))
        async for incident in yielding(filter(self._differs, snapshot.incidents)):
            with self._failures.catch(f"building the alert of incident {incident.id}"):
                self._reconcile(factory, incident, in_hours)
        for event in factory.events:
            incident = event.incident
            if event.type is EventType.REPAIR_HELD and selection.has_incident(snapshot, incident):
                text = ["The repair has held", f"It was: {incident.lead.summary}"]
                if (repair := incident.repair) and repair.left_open and repair.covers:
                    text.append(f"It covered only: {list_some(repair.covers)}")
                self._report(factory.alert(AlertType.REPORT, incident, None, *text))
            elif event.type is EventType.WIDENED and incident.id in self._notified:
                lead = incident.lead
                text = ["It is part of a wider fault", lead.summary, f"Action: {lead.action}"]
                self._report(factory.alert(AlertType.REPORT, incident, None, *text))
        for window in ended_windows:
            if selection.has_window(snapshot, window.patterns):
                self._report(factory.window_report(window))

    def route_change(self, factory: AlertFactory, incident: Incident) -> None:
        self._factory = factory
        if self._differs(incident) and not self.outbox.receiver.is_for_owners:
            with self._failures.catch(f"building the alert of incident {incident.id}"):
                self._reconcile(
                    factory, incident, self._selection.is_in_hours(factory.snapshot.time)
                )

    def announce(self, snapshot: Snapshot, alert: Alert, action: Action | None) -> None:
        """Filter only by place, since a change to the fabric matters whatever its cause."""
        if not action or self._selection.has_action(snapshot, action):
            self._report(alert)

    def _report(self, alert: Alert) -> None:
        """Queue a report. It is made only once, so outside the hours it is stored until then."""
        if self._selection.is_in_hours(alert.time):
            self._release_held()
            self._put(alert)
        elif alert.type in self.outbox.receiver.wants:
            when = f"This was at {iso_time(round(alert.time))}, outside this receiver's hours."
            place = next(reversed(self._held), 0) + 1
            held = self._held[place] = replace(alert, text=(*alert.text, when))
            key = {"receiver": self._held_as, "place": place}
            self._database.write("outbox", key, {"at": held.time, "record": encode(Alert, held)})

    def _release_held(self) -> None:
        for place, alert in self._held.items():
            self._put(alert)
            self._database.remove("outbox", {"receiver": self._held_as, "place": place})
        self._held.clear()

    def _differs(self, incident: Incident) -> bool:
        """Whether an incident is severe enough to send, and is not as it was last sent."""
        state = incident.severity, bool(incident.acknowledged)
        return (
            self._notified.get(incident.id) != state
            and incident.severity.level >= self._settings.min_severity.level
        )

    def _reconcile(self, factory: AlertFactory, incident: Incident, in_hours: bool) -> None:
        """Outside the hours or in a silence, hold back everything but an acknowledgement."""
        notified = self._notified.get(incident.id)
        is_quiet = not in_hours or bool(incident.silenced_until)
        if not notified and (
            is_quiet or not self._selection.has_incident(factory.snapshot, incident)
        ):
            return
        severity = notified.severity if notified and is_quiet else incident.severity
        if notified == (now := _NotifiedState(severity, bool(incident.acknowledged))):
            return
        if not notified or notified.severity is not now.severity:
            kind = AlertType.ESCALATED if notified else AlertType.OPENED
            self._put(factory.alert(kind, incident, notified and notified.severity))
        if now.acknowledged:
            self._put(factory.alert(AlertType.ACKNOWLEDGED, incident, now.severity))
        self._notified[incident.id] = now
        self._database.write("told", self._row_key(incident.id), now._asdict())

    def _row_key(self, incident: int) -> dict[str, Any]:
        return {"receiver": self.outbox.key, "incident": incident}

    def _put(self, alert: Alert) -> None:
        if alert.type in self.outbox.receiver.wants:
            self.outbox.put(alert)

    def _firing(self) -> Iterator[Alert]:
        if factory := self._factory:
            for number, (severity, _) in list(self._notified.items()):
                if (incident := factory.unresolved.get(number)) and not incident.silenced_until:
                    # A repeat must not give away a severity that is being held back.
                    as_sent = replace(incident, severity=severity)
                    yield factory.alert(AlertType.OPENED, as_sent, None, is_repeat=True)
