"""Every port's module and other details."""

from collections.abc import Sequence

from fabwatch.engine.ingest.port_index import Selection
from fabwatch.model.batch import Batch
from fabwatch.model.state_codec import StateCodec
from fabwatch.model.topology import NO_DETAILS, Details, Module
from fabwatch.util.arrays import Indices


class Inventory:
    """Details and part numbers by port. Snapshots share these dicts, so changes make copies."""

    def __init__(self) -> None:
        self.details: dict[int, Details] = {}
        self.parts: dict[int, str] = {}
        self._given: dict[str, object] = {}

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
            if batch.details and batch.details is not self._given.get(batch.source.name):
                self._given[batch.source.name] = batch.details
                for row, details in batch.details.items():
                    port = rows.start + row if isinstance(rows, slice) else int(rows[row])
                    known = changed.get(port) or self.details.get(port, NO_DETAILS)
                    if (merged := _merged(details, known)) != known:
                        changed[port] = merged
        replaced = {
            port: old
            for port, details in changed.items()
            if (old := self.details.get(port, NO_DETAILS).module)
            and old.serial not in (None, _serial(details))
        }
        if changed:
            self.details = {**self.details, **changed}
            parts = {port: x.module.part for port, x in changed.items() if x.module}
            if any(part and part != self.parts.get(port) for port, part in parts.items()):
                self.parts = {**self.parts, **{port: x for port, x in parts.items() if x}}
        return replaced


def _merged(new: Details, known: Details) -> Details:
    """Merge new details over known ones, but keep a module whose serial only `known` has."""
    if _serial(known) and not _serial(new):
        new = new._replace(module=None)
    return new.over(known)


def _serial(details: Details) -> str | None:
    return details.module.serial if details.module else None
