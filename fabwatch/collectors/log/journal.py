"""Reads the journal's new entries with journalctl."""

import asyncio
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from fabwatch.collectors import commands
from fabwatch.collectors.log.reader import Progress, Written, user_ids
from fabwatch.util.errors import SourceError
from fabwatch.util.units import MINUTE, printable

_MAX_BYTES = 8 << 20  # In one sweep.
_MAX_HISTORY = 50_000  # Entries, at the first start.
_UPTIME = "_SOURCE_MONOTONIC_TIMESTAMP"  # It falls when the host has restarted.
_FIELDS = ("MESSAGE", "_TRANSPORT", "_HOSTNAME", "_COMM", "_UID", _UPTIME)
# Other services, such as sshd and container runtimes, log users' text as root. Each is given by
# the 15 characters that the kernel keeps of its name, with the name in full.
_SERVICES = {
    "opensm": "opensm",
    "slurmctld": "slurmctld",
    "nv-fabricmanage": "nv-fabricmanager",
    "systemd-network": "systemd-networkd",
}


class JournalReader:
    def __init__(self, folder: Path | None, trusted: Sequence[str | int]) -> None:
        self._folder = folder
        self._users = {str(x) for x in (0, os.geteuid(), *user_ids(trusted))}
        self.cursor: str | None = None  # Empty if it has had no entry since the first start.

    async def fetch(self, progress: Progress) -> bytes:
        """Return entries as JSON lines, from the cursor's own onwards."""
        program = [commands.find_tool("journalctl", "systemd"), "--no-pager"]
        program += [f"--directory={self._folder}"] if self._folder else []
        argv = [*program, "--output=json", f"--output-fields={','.join(_FIELDS)}"]
        # --after-cursor would skip an entry if the cursor's own has been deleted.
        argv += [f"--cursor={self.cursor}"] if self.cursor else [f"--lines={_MAX_HISTORY}"]
        argv += ["_TRANSPORT=kernel", "+", *(f"_COMM={name}" for name in _SERVICES)]
        process = await commands.start(*argv)
        assert process.stdout
        assert process.stderr
        complaints = asyncio.create_task(process.stderr.read())
        try:
            output = await process.stdout.readexactly(_MAX_BYTES)
            progress.is_behind = True
        except asyncio.IncompleteReadError as short:
            output = short.partial
            await process.wait()
        finally:
            await commands.end(process)
            await process.stdout.read()  # Its pipes close only once they are empty.
        said = (await complaints).decode(errors="replace")
        if not output:  # With JSON output, journalctl does not say that it can see nothing.
            said += (await commands.run(*program, "--disk-usage", seconds=MINUTE)).stderr
        if "insufficient permissions" in said or "not seeing messages" in said:
            raise SourceError("cannot read the journal: add this user to the group systemd-journal")
        if "No journal files" in said or (process.returncode and not progress.is_behind):
            why = commands.Output(process.returncode or 0, "", said).error_text
            raise SourceError(f"journalctl: {printable(why)}")
        return output[: output.rfind(b"\n") + 1]

    def read(
        self, output: bytes, progress: Progress, history_until: float, now: float
    ) -> Iterator[tuple[Written, bytes]]:
        """Yield the entries that the system wrote, as the scanner takes them."""
        entries = [json.loads(line) for line in output.split(b"\n") if line.startswith(b"{")]
        if entries and self.cursor:
            if entries[0]["__CURSOR"] == self.cursor:
                del entries[0]
            else:
                progress.gaps.append("the journal no longer has the last entry that was read")
        lines: dict[bool, list[str]] = {True: [], False: []}
        for entry in entries:
            if tag := self._tag(entry):
                micros = entry["__REALTIME_TIMESTAMP"]
                fields = {"MESSAGE": _text(entry.get("MESSAGE")), "SYSLOG_IDENTIFIER": tag}
                fields[_UPTIME] = _text(entry.get(_UPTIME))
                # Early in a boot this host may be "localhost", so only a folder's names are used.
                host = {"_HOSTNAME": _text(entry.get("_HOSTNAME"))} if self._folder else {}
                line = json.dumps(fields | host | {"__REALTIME_TIMESTAMP": micros})
                lines[int(micros) / 1e6 < history_until].append(line + "\n")
        for is_history, each in lines.items():
            yield Written("journal", now, is_history=is_history), "".join(each).encode()
        self.cursor = entries[-1]["__CURSOR"] if entries else self.cursor or ""

    def _tag(self, entry: dict[str, Any]) -> str | None:
        """Name the writer by the fields that journald itself adds, which no user can forge."""
        if entry.get("_TRANSPORT") == "kernel":
            return "kernel"
        is_trusted = _text(entry.get("_UID")) in self._users
        return _SERVICES.get(_text(entry.get("_COMM"))) if is_trusted else None


def _text(value: object) -> str:
    """Read a field, which is a list of bytes if it is not printable, and null if it is long."""
    if isinstance(value, list) and all(isinstance(x, int) for x in value):
        return bytes(value).decode(errors="replace")
    return value if isinstance(value, str) else ""
