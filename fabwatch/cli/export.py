"""The command that saves the daemon's data as Parquet tables."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from fabwatch.cli.client import Client
from fabwatch.cli.options import PAST_HELP, Json, TokenFile, Until, Url, parsing, past_time
from fabwatch.cli.terminal import print_json, say, warn, working
from fabwatch.report.text import seconds
from fabwatch.util.errors import InputError
from fabwatch.util.units import iso_time

# A table comes after those that refer to it, so that it has the rows that they name.
_FILES = "events.parquet", "jobs.parquet", "incidents.parquet", "links.parquet"
_TIMEOUT = 600  # Seconds.


def export(
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to write the tables in.")],
    since: Annotated[
        str | None, typer.Option(metavar="TIME", help=f"{PAST_HELP} Default: all that is stored.")
    ] = None,
    until: Until = None,
    url: Url = None,
    token_file: TokenFile = None,
    as_json: Json = False,
) -> None:
    """Write the incidents, events, links and jobs as Parquet tables, for pandas or DuckDB.

    Example: fabwatch export --out data --since 90d
    """
    client = Client(url, _TIMEOUT, token_file)
    now = client.get("impact", "time")["time"]  # Every table gets the same times, by its clock.
    period: dict[str, str] = {}
    for name, text in (("since", since), ("until", until)):
        with parsing(f"--{name}"):
            period |= {name: iso_time(past_time(f"--{name}", text, seconds(now)))} if text else {}
    try:
        out.mkdir(parents=True, exist_ok=True)
        if folder := next((out / name for name in _FILES if (out / name).is_dir()), None):
            raise InputError(f"{folder} is a folder; choose another --out")
        with TemporaryDirectory(prefix=".export-", dir=out) as unfinished, working("Exporting"):
            for name in _FILES:
                Path(unfinished, name).write_bytes(client.parquet(f"export/{name}", period.items()))
            for name in _FILES:
                Path(unfinished, name).replace(out / name)
    except OSError as error:
        raise InputError(f"cannot write in {out}: {error.strerror}") from None
    if trouble := client.get("health", "trouble")["trouble"]:
        warn(f"the daemon {trouble}, so the latest events may be missing")
    if as_json:
        print_json({"files": [str(out / name) for name in sorted(_FILES)]})
    else:
        say(f"Wrote {', '.join(sorted(_FILES))} in {out}")
