"""Numbered log lines, and a log collector that is driven as the daemon drives it."""

import asyncio
import os
import subprocess
import time
from datetime import UTC, datetime

from fabwatch.collectors.base import CollectorContext
from fabwatch.collectors.log.collector import LogSettings
from fabwatch.model.source_health import SourceHealth
from fabwatch.model.state_codec import StateCodec
from fabwatch.util.errors import SourceError
from tests.support.processes import need

GPU_LOST = "NVRM: Xid (PCI:0000:c1:00): 79, pid=1, name=train, GPU has fallen off the bus."
REMOTE = "/lib/systemd/systemd-journal-remote"


def link_down(number):
    return f"mlx5_core 0000:41:00.0 eth{number}: Link down"


def syslog(message, at=None, host="node1"):
    return (
        f"{datetime.fromtimestamp(at or time.time(), UTC).isoformat()} {host} kernel: {message}\n"
    )


def numbered(*numbers, at=None):
    return "".join(syslog(link_down(each), at) for each in numbers)


def numbers(lines):
    return [int(line.at.port.removeprefix("eth")) for line in lines]


def append(path, text):
    with path.open("a") as file:
        file.write(text)


class Follower:
    def __init__(self, interval=10, **settings):
        self._settings, self._context = (
            LogSettings(**settings),
            CollectorContext(time.time, interval),
        )
        self.collector, self.saved = self._settings.build("log", self._context), {}

    def sweep(self, consume=True):
        health = SourceHealth("log", 0, last_success=1)
        try:
            batch = asyncio.run(self.collector.collect())
        except SourceError as error:
            batch, health = None, SourceHealth("log", 0, error=str(error))
        self.health = self.collector.describe(health)
        if batch and consume:
            batch.acknowledge()
        return list(batch.lines) if batch else []

    def read(self, consume=True):
        return numbers(self.sweep(consume))

    def save(self):
        self.collector.sync_state(StateCodec(self.saved, loading=False))

    def stop(self, save=True):
        if save:
            self.save()
        asyncio.run(self.collector.close())
        self.collector = self._settings.build("log", self._context)
        self.collector.sync_state(StateCodec(self.saved, loading=True))


def write_journal(path, *entries):
    """Add entries to a real journal file. Each is its fields, over those of a kernel message."""
    text = b""
    for entry in entries:
        micros = int(entry.get("at", time.time()) * 1e6)
        fields = {"__REALTIME_TIMESTAMP": micros, "__MONOTONIC_TIMESTAMP": micros % 10**12}
        fields |= {"_BOOT_ID": "1" * 32, "_HOSTNAME": "node1", "_TRANSPORT": "kernel"}
        for key, value in (fields | entry).items():
            data = value if isinstance(value, bytes) else str(value).encode()
            if key.startswith("__") or key == "_BOOT_ID":
                text += key.encode() + b"=" + data + b"\n"
            elif key != "at":
                text += key.encode() + b"\n" + len(data).to_bytes(8, "little") + data + b"\n"
        text += b"\n"
    argv = [need(REMOTE, "systemd-journal-remote"), "--split-mode=none", "-o", os.fspath(path), "-"]
    subprocess.run(argv, input=text, check=True, capture_output=True)
