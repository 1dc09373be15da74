"""What the commands print. Names from a fabric or a file stay text: no markup, no escapes."""

import json
import sys
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from fabwatch.model.incident import IncidentJson
from fabwatch.report.text import Line, incident_lines
from fabwatch.util.errors import InputError
from fabwatch.util.units import printable

if TYPE_CHECKING:  # rich is slow to import, and JSON does not need it.
    from rich.text import Text

_Item = TypeVar("_Item")

STDOUT = Path("-")

_MIN_WRAP_WIDTH = 20  # Columns. With less room, the terminal wraps the line.


def say(text: str = "", style: str = "") -> None:
    words = text.lstrip(" ")
    show([Line(words, style, " " * (len(text) - len(words)))])


def show(lines: Iterable[Line]) -> None:
    """Print lines, wrapped between words on a terminal, and whole in a pipe, for grep."""
    from rich.console import Console
    from rich.text import Text

    console = Console(soft_wrap=True)
    width = console.width if sys.stdout.isatty() else 0
    with console.capture() as styled:
        for line in lines:
            console.print(Text("\n").join(wrapped(line, width)))
    text = styled.get().encode(console.encoding, "replace").decode(console.encoding)
    print(text, end="", flush=True)


def wrapped(line: Line, width: int) -> "list[Text]":
    from rich.text import Text

    lead, text = printable(line.lead), printable(line.text)
    room, parts = width - len(lead), [text]
    if _MIN_WRAP_WIDTH <= room < len(text) and not line.is_command:
        parts = textwrap.wrap(text, room, break_long_words=False, break_on_hyphens=False)
    return [
        Text.assemble(" " * len(lead) if place else (lead, line.lead_style), (part, line.style))
        for place, part in enumerate(parts)
    ]


def print_json(document: Mapping[str, Any]) -> None:
    print(json.dumps(document, indent=2, allow_nan=False))


def warn(text: str) -> None:
    print(f"fabwatch: warning: {printable(text)}", file=sys.stderr)


def show_incidents(incidents: Sequence[IncidentJson], ongoing: bool = True) -> None:
    show(line for incident in incidents for line in incident_lines(incident, ongoing))


def check_page_path(path: Path, stdout_is_taken: bool) -> None:
    """Refuse to overwrite a file that is not HTML, since `--html` is easily taken for a flag."""
    if path == STDOUT and stdout_is_taken:
        raise InputError("only one output can go to stdout; give --html a file")
    try:
        if path.is_dir() or not path.parent.is_dir():
            raise InputError(f"--html {path}: name a file in a folder that exists")
        if path.is_file() and path.suffix.lower() not in (".html", ".htm"):
            with path.open("rb") as file:
                if not b"<!doctype html".startswith(file.read(14)):
                    raise InputError(f"--html would write over {path}; name another file")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def check_csv_path(path: Path | None, page: Path | None, stdout_is_taken: bool) -> None:
    if path and (path == page or (path == STDOUT and stdout_is_taken)):
        raise InputError("two outputs would go to one place; give --csv a file of its own")


def save_csv(path: Path, text: str) -> None:
    # Excel needs the byte order mark to read UTF-8.
    save(path, text, "utf-8" if path == STDOUT else "utf-8-sig")


def save(path: Path, text: str, encoding: str = "utf-8") -> None:
    if path == STDOUT:
        sys.stdout.buffer.write(text.encode(encoding))
        return
    try:
        path.write_bytes(text.encode(encoding))
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    if sys.stderr.isatty():
        print(f"Wrote {printable(str(path))}", file=sys.stderr)


def with_progress(items: Iterable[_Item], label: str, total: float) -> Iterator[_Item]:
    """Show a progress bar while iterating, if stderr is a terminal."""
    if not sys.stderr.isatty():
        return iter(items)
    from rich.console import Console
    from rich.progress import track

    return iter(track(items, label, total=total, console=Console(stderr=True), transient=True))


@contextmanager
def working(label: str) -> Iterator[None]:
    """Show a spinner and the elapsed time, if stderr is a terminal."""
    if not sys.stderr.isatty():
        yield
        return
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TimeElapsedColumn

    columns = SpinnerColumn("line"), label, TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
        progress.add_task(label, total=None)
        yield
