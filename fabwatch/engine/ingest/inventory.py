"""Every port's module and other details."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from fabwatch.engine.ingest.port_index import Selection
from fabwatch.model.batch import Batch
from fabwatch.model.state_codec import StateCodec
from fabwatch.model.topology import NO_DETAILS, Details, Module, Port
from fabwatch.util.arrays import Indices


class Reflash(NamedTuple):
    """New firmware in a port's module, or in its adapter or switch."""

    port: int
    of_module: bool
    before: str
    after: str


class Inventory:
    """Details and part numbers by port. Snapshots share these dicts, so changes make copies."""

    def __init__(self) -> None:
        self.details: dict[int, Details] = {}
        self.parts: dict[int, str] = {}
        self.reflashes: list[Reflash] = []  # In the latest step.
        self._given: dict[str, tuple[tuple[Port, ...], Mapping[int, Details]]] = {}

    def sync_state(self, codec: StateCodec) -> None:
        self.details = codec.pairs("details", int, Details, self.details, frozen=True)
        self.parts = codec.pairs("parts", int, str, self.parts, frozen=True)

    def erase(self, ports: Indices) -> None:
        gone = set(ports.tolist())
        self.details = {port: x for port, x in self.details.items() if port not in gone}
        self.parts = {port: x for port, x in self.parts.items() if port not in gone}

    def update(self, batches: Sequence[tuple[Batch, Selection]]) -> dict[int, Module]:
        """Merge in the batches' details. Return, by port, the modules that were taken out."""
        changed: dict[int, Details] = {}
        for batch, rows in batches:
            ports, before = self._given.get(batch.source.name, ((), {}))
            if batch.details and batch.details is not before:
                self._given[batch.source.name] = batch.ports, batch.details
                before = before if ports == batch.ports else {}
                for row, details in batch.details.items():
                    port = rows.start + row if isinstance(rows, slice) else int(rows[row])
                    known = changed.get(port) or self.details.get(port, NO_DETAILS)
                    if details != known:
                        news = _news(details, before.get(row, NO_DETAILS), known)
                        if any(news) and (merged := _merged(news, known)) != known:
                            changed[port] = merged
        earlier = {port: self.details[port] for port in changed if port in self.details}
        self.reflashes = [
            x for at, old in earlier.items() for x in _reflashes(at, old, changed[at])
        ]
        replaced = {
            port: old.module
            for port, old in earlier.items()
            if old.module and _is_replaced(old.module, changed[port].module or Module())
        }
        if changed:
            self.details = {**self.details, **changed}
            parts = {port: x.module.part for port, x in changed.items() if x.module}
            if any(part and part != self.parts.get(port) for port, part in parts.items()):
                self.parts = {**self.parts, **{port: x for port, x in parts.items() if x}}
        return replaced


def _news(new: Details, before: Details, known: Details) -> Details:
    """Leave out what a source only repeats, since another may have reported a change meanwhile."""
    return new._replace(
        module=None if known.module and new.module == before.module else new.module,
        firmware=None if known.firmware and new.firmware == before.firmware else new.firmware,
    )


def _merged(new: Details, known: Details) -> Details:
    """Merge new details over known ones. Only another serial replaces a module that has one."""
    merged, old = new.over(known), known.module
    if old and old.serial and not _serial(merged):
        merged = merged._replace(module=old)
    elif old and merged.module and merged.module.is_same(old) is not False:
        firmware = _version(merged.module.firmware, old.firmware)
        merged = merged._replace(module=merged.module._replace(firmware=firmware))
    return merged._replace(firmware=_version(merged.firmware, known.firmware))


def _version(new: str | None, known: str | None) -> str | None:
    """Keep the known spelling of a version, unless the new one says more."""
    is_same = new and known and new != known and _is_same_version(new, known)
    return known if is_same and len(_numbers(new or "")) <= len(_numbers(known or "")) else new


def _is_same_version(one: str, other: str) -> bool:
    short, long = sorted((_numbers(one), _numbers(other)), key=len)
    return short in (long, long[:2])  # ethtool gives only two of a module's three numbers.


def _numbers(version: str) -> list[str]:
    plain = version.lower().partition("(")[0].removeprefix("v")
    return [part.lstrip("0") for part in re.findall("[0-9]+|[a-z]+", plain)]


def _reflashes(port: int, old: Details, new: Details) -> Iterator[Reflash]:
    pairs = {False: (old.firmware, new.firmware)}
    if old.module and new.module and not _is_replaced(old.module, new.module):
        is_same = old.module.is_same(new.module) is not False
        pairs[True] = old.module.firmware, new.module.firmware if is_same else None
    for of_module, (before, after) in pairs.items():
        if before and after and before != after and not _is_same_version(before, after):
            yield Reflash(port, of_module, before, after)


def _is_replaced(old: Module, new: Module) -> bool:
    return old.serial not in (None, new.serial) and not old.is_same(new)


def _serial(details: Details) -> str | None:
    return details.module.serial if details.module else None
