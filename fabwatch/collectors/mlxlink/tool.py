"""Runs mlxlink, or its open-source twin mstlink, with options that only read."""

import contextlib
import os

from fabwatch.collectors import commands
from fabwatch.collectors.mlxlink.targets import PollTarget
from fabwatch.formats.infiniband import mlxlink
from fabwatch.formats.infiniband.mlxlink_values import parse_port
from fabwatch.formats.text import decode
from fabwatch.model.batch import Row
from fabwatch.util.errors import ParseError, SetupError, SourceError

_SHOW = ("--show_module", "--show_counters", "--json")
_HISTOGRAM = ("--rx_fec_histogram", "--show_histogram")


def find_command(configured: tuple[str, ...]) -> tuple[str, ...]:
    for name in configured[:1] or ("mlxlink", "mstlink"):
        with contextlib.suppress(SetupError):
            return commands.find_tool(name, "mstflint"), *configured[1:]
    if configured:
        raise SetupError(f"cannot find {configured[0]}; check `command`")
    raise SetupError("mlxlink and mstlink are not on the PATH; install MFT or the mstflint package")


class Tool:
    def __init__(self, command: tuple[str, ...], seconds: float) -> None:
        self._command, self._seconds = command, seconds
        self._no_histogram: set[str] = set()  # Devices that fail when asked for a histogram.

    async def read(self, target: PollTarget) -> Row:
        if target.device not in self._no_histogram:
            try:
                return await self._run(target, *_HISTOGRAM)
            except SourceError as error:
                if "histogram" not in str(error).lower():
                    raise
        row = await self._run(target)
        if row.gauges.get("up"):  # A port that is down has no histogram on any device.
            self._no_histogram.add(target.device)
        return row

    async def _run(self, target: PollTarget, *more: str) -> Row:
        address = "-d", target.device, *(("-p", target.place) if target.place else ())
        output = await commands.run(*self._command, *address, *_SHOW, *more, seconds=self._seconds)
        try:
            # The tool exits 1 if any part failed, but still prints the other parts.
            parsed = mlxlink.parse_mlxlink(decode(output.stdout.encode()))
            if parsed.readings:
                return parse_port(target.port, parsed.readings[0].fields)
        except ParseError as error:
            raise SourceError(f"its output, {error}") from None
        stderr = decode(output.stderr.encode())
        messages = [*parsed.failures, *mlxlink.failures(stderr)]
        reason = "; ".join(messages) or commands.Output(output.status, "", stderr).error_text
        if os.geteuid() and "permission denied" in reason.lower():
            reason += " (the tool needs root; see `command`)"
        elif "histogram" in stderr.lower() and "histogram" not in reason.lower():
            reason += " (it has no FEC histogram)"
        raise SourceError(reason)
