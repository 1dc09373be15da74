"""A stand-in for mlxlink, and written output for it to print."""

import asyncio
import json
import os

from tests.support.processes import PATIENCE

_SCRIPT = """#!/bin/sh
echo "$*" >> "${0%/*}/calls"
file="${0%/*}/$2"
[ "$3" = -p ] && file="$file/$4"
case "$*" in *histogram*) [ -e "$file/with-histogram" ] && exec sh "$file/with-histogram";; esac
[ -e "$file/output" ] && exec cat "$file/output"
printf '\\033[31m \\n\\033[0m \\n'
echo "-E- Failed to open device: \\"$2\\", No such file or directory" >&2
exit 1
"""


def output(errors=(10, 20, 30, 40), state="Active", **more):
    counters = {
        "Symbol Errors": "0",
        "Effective Physical Errors": "0",
        "Effective Physical BER": "15E-255",
        "Raw Physical Errors Per Lane": {"values": [str(each) for each in errors]},
        "Raw Physical BER": "4E-9",
        "Link Down Counter": "3",
    }
    sections = {
        "Operational Info": {"State": state, "Speed": "IB-HDR", "Width": "4x"},
        "Module Info": {"Vendor Name": "Acme", "Vendor Serial Number": "S1"},
        "Physical Counters and BER Info": counters,
    }
    document = {"result": {"output": sections}, "status": {"code": 0, "message": "success"}}
    return json.dumps(document | more, indent=2)


class StandIn:
    """It fails as mstlink 4.21 does for any port that has not been given an output."""

    def __init__(self, folder, monkeypatch):
        self.folder = folder / "tool"
        self.folder.mkdir()
        (self.folder / "calls").touch()
        (self.folder / "mlxlink").write_text(_SCRIPT)
        (self.folder / "mlxlink").chmod(0o755)
        monkeypatch.setenv("PATH", f"{self.folder}:{os.environ['PATH']}")

    def set(self, address, text, name="output"):
        (self.folder / address).mkdir(parents=True, exist_ok=True)
        (self.folder / address / name).write_text(text)

    @property
    def calls(self):
        return (self.folder / "calls").read_text().splitlines()


async def gather(collector, ports):
    """The batches up to the one that makes this many rows."""
    batches = []
    async with asyncio.timeout(PATIENCE):
        while sum(len(batch.ports) for batch in batches) < ports:
            await asyncio.sleep(0.02)
            batches.append(await collector.collect())
    return batches
