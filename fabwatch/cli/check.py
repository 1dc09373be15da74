"""`fabwatch check`. It has its own parser, since typer is slow to load and exits 2 on a typo."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from fabwatch.cli.client import TOKEN_FILE_HELP, URL_HELP, Client
from fabwatch.util.errors import FabwatchError, InputError
from fabwatch.util.units import plural, printable

if TYPE_CHECKING:
    from fabwatch.model.api import HostCheckJson

SUMMARY = (
    "Say whether hosts' links are fit for a job: exit 0 fine, 1 warning, 2 critical, 3 unknown."
)

_EXIT = {"critical": 2, "warning": 1, "unknown": 3, "ok": 0}  # The most severe first.
_PER_REQUEST = 100  # Arguments, to keep within the length of a URL.


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see `fabwatch check --help`")


def check(arguments: Sequence[str]) -> int:
    parser = _Parser(
        prog="fabwatch check",
        description=SUMMARY,
        epilog="Example: fabwatch check 'gpu[01-04]' --url http://mgmt01:10490",
    )
    parser.add_argument("hosts", nargs="+", metavar="HOST", help="A name, or a Slurm host list.")
    parser.add_argument("--url", help=URL_HELP)
    parser.add_argument("--token-file", type=Path, metavar="FILE", help=TOKEN_FILE_HELP)
    parser.add_argument("--timeout", type=seconds, default=5, metavar="S", help="Default: 5.")
    parser.add_argument("--json", action="store_true", help="Print JSON, and nothing else.")
    hosts: list[HostCheckJson] = []
    failure = None
    try:
        options = parser.parse_intermixed_args(arguments)
        client = Client(options.url, options.timeout, options.token_file)
        for first in range(0, len(options.hosts), _PER_REQUEST):
            asked = [("host", each) for each in options.hosts[first : first + _PER_REQUEST]]
            hosts += client.get("check", "hosts", asked)["hosts"]
    except FabwatchError as error:
        failure = str(error)
    found = {host["status"] for host in hosts} | ({"unknown"} if failure else set())
    status = next(each for each in _EXIT if each in found)
    if "--json" in arguments:
        print(json.dumps({"status": status, "hosts": hosts, "error": failure}, indent=2))
    else:
        print("\n".join(map(printable, _lines(hosts, failure))))
    return _EXIT[status]


def seconds(text: str) -> float:
    if not 0 < float(text) <= 3600:
        raise ValueError
    return float(text)


def _lines(hosts: list["HostCheckJson"], failure: str | None) -> list[str]:
    """Format the result. The Slurm script reads the first two lines, and drains with the first."""
    unfit = [x for status in _EXIT for x in hosts if x["status"] == status and status != "ok"]
    lines = [f"{host['status'].upper()} {host['host']}: {host['summary']}" for host in unfit]
    if len(hosts) == 1 and hosts[0]["status"] in ("warning", "critical"):
        if hosts[0].get("widespread"):
            lines.append("Most hosts have this fault, so draining this one would not help.")
        elif hosts[0].get("aborts_jobs", True) is None:
            lines.append("Whether it would abort a job is unknown.")
        elif not hosts[0].get("aborts_jobs", True):
            lines.append("It would not abort a job.")
    lines += [f"UNKNOWN: {failure}"] if failure else []
    ok = f"OK: no fault on the links of {plural(len(hosts), 'host')} would harm a new job"
    # The nodes may be upgraded before the daemon is.
    ignored = sum(len(host.get("ignored", ())) for host in hosts)
    return lines or [ok + f", apart from {plural(ignored, 'ignored link')}" * bool(ignored)]
