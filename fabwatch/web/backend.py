"""What the routes need of the daemon, beside the published snapshot."""

from typing import Protocol

from fabwatch.model.controls import Command, Silence
from fabwatch.store.history import History
from fabwatch.store.records import Records


class Backend(Protocol):
    records: Records
    history: History

    @property
    def write_error(self) -> str | None:
        """Why a restart would lose the latest writes. None if they are on disk."""

    def now(self) -> float: ...

    async def command(self, command: Command) -> None: ...

    async def add_silence(self, silence: Silence) -> Silence: ...

    async def end_silence(self, number: int) -> Silence: ...
