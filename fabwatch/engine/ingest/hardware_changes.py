"""Writes the event log's entries for new adapters, modules and firmware, and changes of speed."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fabwatch.engine.common.port_arrays import Part
from fabwatch.engine.common.rate_limit import RateLimit
from fabwatch.engine.ingest.readings import Readings
from fabwatch.engine.step import Step
from fabwatch.model.event_log import EntryType, LogEntry
from fabwatch.model.state_codec import StateCodec
from fabwatch.model.topology import NO_DETAILS, Module
from fabwatch.model.wiring import Wiring
from fabwatch.util.arrays import Floats, Indices, which
from fabwatch.util.units import HOUR, plural

_Json = dict[str, Any]


class Speeds(NamedTuple):
    """Each port's last known speed and width. A port that is down keeps those that it had."""

    speed_gbps: Floats
    lanes: Floats

    @classmethod
    def from_readings(cls, readings: Readings) -> "Speeds":
        return cls(readings.setting("speed_gbps"), readings.setting("lanes"))


class HardwareChanges(Part):
    """Both ends of a link report a change, often in different steps. It is logged once."""

    def __init__(self) -> None:
        # By link, and only for the links that have changed:
        self._logged_speeds: dict[int, dict[str, float]] = {}
        self._pending_speeds: dict[int, dict[str, float]] = {}  # Not yet logged.
        self._changed_at: dict[int, float] = {}  # When each of those last changed.
        self._limits: dict[int, RateLimit] = {}
        self._logged_serials: dict[int, tuple[str | None, str | None]] = {}  # Old and new.
        # By what has the firmware, and its first port: its serial and its new version.
        self._logged_firmware: dict[tuple[str, int], tuple[str | None, str]] = {}

    def sync_state(self, codec: StateCodec) -> None:
        speed, serials = dict[str, float], tuple[str | None, str | None]
        self._logged_speeds = codec.pairs("speeds", int, speed, self._logged_speeds)
        self._pending_speeds = codec.pairs("pending", int, speed, self._pending_speeds)
        self._changed_at = codec.pairs("changed_at", int, float, self._changed_at)
        self._logged_serials = codec.pairs("serials", int, serials, self._logged_serials)
        self._logged_firmware = codec.pairs(
            "firmware", tuple[str, int], tuple[str | None, str], self._logged_firmware
        )

    def update(
        self, step: Step, old_speeds: Speeds, old_modules: Mapping[int, Module]
    ) -> Iterator[LogEntry]:
        for port in step.recabled.tolist():
            for known in (self._logged_speeds, self._pending_speeds, self._changed_at):
                known.pop(port, None)
            self._limits.pop(port, None)
            self._logged_serials.pop(port, None)
        if old_modules:
            yield from self._new_modules(step, old_modules)
        yield from self._new_firmware(step)
        self._compare_speeds(step, old_speeds)
        if self._pending_speeds:
            yield from self._new_speeds(step)

    def _new_modules(self, step: Step, old_modules: Mapping[int, Module]) -> Iterator[LogEntry]:
        wiring, details = step.wiring, step.readings.inventory.details
        for link in dict.fromkeys(wiring.link_of[list(old_modules)].tolist()):
            old = {end: old_modules[end] for end in wiring.ends(link) if end in old_modules}
            new = {end: details[end].module or Module() for end in old}
            first = next(iter(old))
            # Both ends of a copper or active optical cable have the same serial number.
            serials = old[first].serial, new[first].serial
            if self._logged_serials.get(link) != serials:
                self._logged_serials[link] = serials
                text = " ".join(
                    f"The module in {wiring.ports[end]} was replaced:"
                    f" {_module_text(old[end])} is now {_module_text(new[end])}."
                    for end in old
                )
                values = _modules_json(wiring, old), _modules_json(wiring, new)
                yield _entry(step, EntryType.MODULE_REPLACED, link, text, *values)

    def _new_firmware(self, step: Step) -> Iterator[LogEntry]:
        done: set[tuple[int, bool]] = set()
        for port, of_module, before, after in step.readings.inventory.reflashes:
            if (port, of_module) in done:
                continue
            of, name, serial, ports = _owner(step, port, of_module)
            done.update((each, of_module) for each in ports)
            if self._logged_firmware.get(key := (of, min(ports))) != (serial, after):
                self._logged_firmware[key] = serial, after
                yield LogEntry(
                    step.now,
                    EntryType.FIRMWARE_CHANGED,
                    ports=tuple(step.wiring.ports[each] for each in ports),
                    text=f"The firmware of {name} changed from {before} to {after}.",
                    before={"of": of, "firmware": before},
                    after={"of": of, "firmware": after},
                )

    def _compare_speeds(self, step: Step, old_speeds: Speeds) -> None:
        new_speeds = Speeds.from_readings(step.readings)
        for name, old, new in zip(Speeds._fields, old_speeds, new_speeds, strict=True):
            if old is new:
                continue
            changed: Indices = which(np.abs(new[: len(old)] - old) > 0)  # False if either is NaN.
            for port in np.setdiff1d(changed, step.recabled).tolist():
                link = step.wiring.link_of.item(port)
                before = {x: values.item(port) for x, values in old_speeds._asdict().items()}
                known = {x: value for x, value in before.items() if not math.isnan(value)}
                self._logged_speeds[link] = known | self._logged_speeds.get(link, {})
                self._pending_speeds.setdefault(link, {})[name] = new.item(port)
                self._changed_at[link] = step.now

    def _new_speeds(self, step: Step) -> Iterator[LogEntry]:
        for link, changes in list(self._pending_speeds.items()):
            old = self._logged_speeds[link]
            if (new := old | changes) != old:
                if not self._limits.setdefault(link, RateLimit(HOUR)).allow(step.now):
                    continue
                self._logged_speeds[link] = new
                name = step.wiring.link_name(link)
                text = f"{name} changed from {_speed_text(old)} to {_speed_text(new)}."
                values = _speed_json(old), _speed_json(new)
                entry = _entry(step, EntryType.SPEED_CHANGED, link, text, *values)
                yield replace(entry, time=self._changed_at.get(link, step.now))
            del self._pending_speeds[link]
            self._changed_at.pop(link, None)


def new_adapters(step: Step, replaced: Iterable[tuple[int, int]]) -> Iterator[LogEntry]:
    """Log the hosts' ports whose name has passed to a port with another GUID."""
    for old, new in replaced:
        before, after = step.wiring.ports[old], step.wiring.ports[new]
        was_seen, is_seen = (step.readings.seen_since(port, -math.inf) for port in (old, new))
        # A GUID that was never read, under a name that is read, came from an outdated plan.
        if step.wiring.on_host[new] and before.guid and after.guid and (was_seen or not is_seen):
            was, now = f"{before.guid:#018x}", f"{after.guid:#018x}"
            text = f"The adapter {after} was replaced: GUID {was} is now {now}."
            yield _entry(step, EntryType.ADAPTER_REPLACED, new, text, {"guid": was}, {"guid": now})


def _owner(step: Step, port: int, of_module: bool) -> tuple[str, str, str | None, list[int]]:
    """Find what has a port's firmware: its kind, its name, its serial and all its ports."""
    wiring, details = step.wiring, step.readings.inventory.details
    own, beside = wiring.ports[port], {port, *wiring.ports_of(wiring.node_of.item(port)).tolist()}
    if of_module:
        # A twin module serves two ports, and a cable has one serial at both ends.
        module = details[port].module or Module()
        near = (x for end in beside for x in (end, wiring.far.item(end)))
        modules = {x: details.get(x, NO_DETAILS).module for x in near}
        same = [x for x, each in modules.items() if x == port or (each and each.is_same(module))]
        return "module", f"the module in {own}", module.serial, sorted(same)
    if not wiring.on_host[port]:
        return "switch", f"switch {own.node}", None, sorted(beside)
    device = own.port.partition("/")[0]
    same = [
        x
        for x in beside
        if wiring.ports[x].port.partition("/")[0] == device and not wiring.inside_host[x]
    ]
    return "adapter", f"adapter {own.node}:{device}", None, sorted(same or [port])


def _module_text(module: Module) -> str:
    return " ".join(filter(None, (module.vendor, module.part, module.serial)))


def _modules_json(wiring: Wiring, modules: Mapping[int, Module]) -> _Json:
    return {
        "modules": [
            {"port": wiring.ports[port].to_json(), "vendor": vendor, "part": part, "serial": serial}
            for port, (vendor, part, serial, *_) in modules.items()
        ]
    }


def _speed_text(speed: Mapping[str, float]) -> str:
    gbps, lanes = speed.get("speed_gbps"), speed.get("lanes")
    words = f"{gbps:g} Gb/s" if gbps else "", plural(round(lanes), "lane") if lanes else ""
    return " on ".join(filter(None, words))


def _speed_json(speed: Mapping[str, float]) -> _Json:
    gbps, lanes = speed.get("speed_gbps"), speed.get("lanes")
    return {"speed_gbps": gbps and round(gbps, 3), "lanes": lanes and round(lanes)}


def _entry(
    step: Step, change: EntryType, link: int, text: str, before: _Json, after: _Json
) -> LogEntry:
    ports = tuple(step.wiring.ports[end] for end in step.wiring.ends(link))
    return LogEntry(step.now, change, ports=ports, text=text, before=before, after=after)
