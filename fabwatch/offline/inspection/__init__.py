"""Recognises a file, a folder or an archive, and says what it holds.

To add a format, write its function in its family's module, and add a row to `readers.READERS`.
To find it in a pasted terminal too, add a row to `formats.tool_marks.MARKS`.
"""

from pathlib import Path

from fabwatch.formats.infiniband.ib_names import Namer
from fabwatch.formats.logs.recognise import is_job_output, recognise
from fabwatch.formats.parallel_shell import unlabelled
from fabwatch.formats.tables.cable_headers import CableList
from fabwatch.formats.text import head, read_content, without_prompts
from fabwatch.formats.tool_marks import advice
from fabwatch.offline.inspection.contents import PLACEHOLDERS, Contents, InputFile
from fabwatch.offline.logs.reading import Log, LogReader
from fabwatch.offline.spool import is_trace
from fabwatch.offline.verdict import MAY_BE_MISSING
from fabwatch.runtime.archives import is_archive, unpack
from fabwatch.runtime.files import CUT_SHORT, content_of, naming, refuse_bare_utf16
from fabwatch.util.errors import InputError, ParseError
from fabwatch.util.units import list_some

LOG = "log"
NO_EVENTS = "no line of this log is about a link"
_SEE_HELP = "`fabwatch inspect --formats` lists what it reads"


class UnknownFormatError(InputError):
    """No reader knows the file or folder."""


def inspect(
    path: Path,
    now: float,
    namer: Namer | None = None,
    whole_trace: bool = False,
    logs: LogReader | None = None,
    cable_list: CableList | None = None,
) -> Contents:
    """Read a file or folder of any known format.

    A trace gives each port's latest values or, with `whole_trace`, all its rows in
    `Contents.trace`.
    """
    logs = logs or LogReader()
    asked = InputFile(path, b"", "", now, namer, whole_trace, cable_list)
    if not is_archive(path):
        return _inspect(asked, logs)
    folder, warnings = unpack(path)
    try:
        contents = _inspect(asked._replace(path=only_entry(folder)), logs)
    except InputError as error:
        raise type(error)(str(error).replace(str(folder), str(path))) from None
    contents.warnings += warnings
    return contents


def entries(folder: Path) -> list[Path]:
    with naming(folder):
        return sorted(each for each in folder.iterdir() if not each.name.startswith("."))


def only_entry(folder: Path) -> Path:
    """Go down through the folders that an archive wraps its content in."""
    while folder.is_dir() and len(inside := entries(folder)) == 1 and not _read_folder(folder):
        folder = inside[0]
    return folder


def _read_folder(path: Path, namer: Namer | None = None) -> Contents | None:
    from fabwatch.offline.inspection import host_tools, infiniband

    return host_tools.read_sysfs(path) or infiniband.read_ibdiagnet_folder(path, namer)


def _inspect(unread: InputFile, logs: LogReader) -> Contents:
    if (path := unread.path).is_dir():
        if contents := _read_folder(path, unread.namer):
            others = [x.name for x in entries(path) if not x.name.startswith("ibdiagnet2")]
            if others and contents.format == "ibdiagnet":
                contents.warnings.append(f"skipped what is not ibdiagnet's: {list_some(others)}")
            return contents
        names = list_some([each.name for each in entries(path)], 3) or "nothing"
        raise UnknownFormatError(
            f"{path}: it holds {names}, and no DEVICE/ports/N folders or ibdiagnet2 files."
            " Name one file, or give it to analyze"
        )
    if is_trace(path):
        with naming(path):
            data = content_of(path)
            if contents := _read(unread._replace(data=data, head=head(data))):
                return contents
    with logs.scan(path) as (log, load), naming(path):
        if log.is_alone:
            return _with_log(None, log)
        data = load()
        return _read_with_log(unread._replace(data=data, head=head(data)), log, logs)


def _read(file: InputFile) -> Contents | None:
    # These import every parser and pandas, which takes as long as scanning a gigabyte of log.
    from fabwatch.offline.inspection.many_hosts import read_many_hosts
    from fabwatch.offline.inspection.paste import read_paste
    from fabwatch.offline.inspection.readers import READERS

    # Files with several tools or hosts are tried first, since each tool's reader matches too.
    readers = read_paste, read_many_hosts, *(x.try_read for x in READERS)
    return next(filter(None, (read(file) for read in readers)), None)


def _read_with_log(file: InputFile, log: Log, logs: LogReader) -> Contents:
    """Read a file that may be a log, something else, or both."""
    contents, warnings = None, []
    try:
        contents = _read(file)
    except ParseError as error:
        if not (log.is_evident or log.job or log.has_context):
            raise ParseError(CUT_SHORT) if log.is_cut else error from None
        warnings += [f"{error}. It is read as a log, so ports {MAY_BE_MISSING}"] * (not log.is_job)
    if contents and log.is_cut:
        raise ParseError(CUT_SHORT)
    if contents and not log.is_evident:
        return contents
    if not (contents or log.lines):
        log.is_job |= log.has_context or (is_job_output(file.head) and not advice(file.head))
        text = "" if "\0" in file.head.lstrip("\0") else unlabelled(file.head) or file.head
        # A few lines are more likely to be a tool's error.
        is_named = file.path.suffix in (".out", ".err", ".log") and text.strip().count("\n") >= 9
        if not (log.is_job or (is_named and not advice(text)) or recognise(text, logs.shapes)):
            why = CUT_SHORT if log.is_cut else _why(file)
            raise UnknownFormatError(f"{file.path}: not a format that fabwatch knows: {why}")
        refuse_bare_utf16(read_content(file.data, 64))
    if not (contents or log.is_job) and log.has_prompts and (hint := advice(file.head)):
        warnings.append(f"skipped some output beside the log: {hint}")
    named = logs.with_terminal_hosts(log, file.data)
    # Beside a tool's output, a lone host keeps the placeholder that its ports have.
    is_unnamed = contents and any(port.node in PLACEHOLDERS for port in contents.ports)
    if not is_unnamed or len({x.at.node for x in named} - {x.at.node for x in log.lines}) > 1:
        log.lines = named
    contents = _with_log(contents, log)
    contents.warnings += warnings
    return contents


def _with_log(contents: Contents | None, log: Log) -> Contents:
    if contents:
        contents.log = log
        return contents
    warnings = [CUT_SHORT] * log.is_cut + [NO_EVENTS] * (not log.lines)
    return Contents(LOG, warnings=warnings, log=log)


def _why(file: InputFile) -> str:
    if not file.head.strip() and isinstance(file.data, bytes):
        return "it is empty"
    if "\0" in file.head:
        return f"it is not text. {_SEE_HELP}"
    lines = (x.strip() for x in without_prompts(file.head).split("\n"))
    first = next(filter(None, lines), "")
    if not first:
        return "it has only prompts or comments"
    return advice(unlabelled(file.head) or file.head) or f"it begins {first[:60]!r}. {_SEE_HELP}"
