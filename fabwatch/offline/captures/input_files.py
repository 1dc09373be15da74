"""Sorts the paths that `analyze` is given by what they hold."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fabwatch.formats.infiniband.ib_names import Namer
from fabwatch.formats.logs.shapes import LogShape
from fabwatch.formats.tables.cable_headers import CableList
from fabwatch.model.trace import Trace
from fabwatch.offline.inspection import LOG, UnknownFormatError, entries, inspect, only_entry
from fabwatch.offline.inspection.contents import NOT_COMPARED, Contents
from fabwatch.offline.logs.reading import Log, LogReader, modified_at
from fabwatch.offline.spool import is_trace
from fabwatch.runtime import files
from fabwatch.runtime.archives import ArchiveError, is_archive, unpack
from fabwatch.util.errors import InputError

_TABLES = {".csv", ".tsv", ".jsonl", ".parquet", ".xlsx"}


@dataclass(slots=True)
class Capture:
    path: Path
    contents: Contents
    modified: float
    time: float = 0.0


@dataclass(slots=True)
class InputFiles:
    log_reader: LogReader
    cable_list: CableList | None = None
    logs: list[Log] = field(default_factory=list)
    traces: list[Trace] = field(default_factory=list)
    trace_files: list[Path] = field(default_factory=list)
    snapshots: list[Capture] = field(default_factory=list)
    topology: Path | None = None
    jobs: Path | None = None
    routes: Path | None = None
    hosts: Path | None = None


def read_input_files(
    paths: Sequence[Path],
    namer: Namer,
    warn: files.Warn,
    shapes: Sequence[LogShape] = (),
    cable_list: CableList | None = None,
) -> InputFiles:
    inputs = InputFiles(LogReader(shapes), cable_list)
    # A log that was just rotated is empty, and is no reason to refuse the rest of its set.
    for path in sorted(dict.fromkeys(paths), key=_is_empty):
        if inputs.logs and _is_empty(path):
            warn(f"{path}: skipped: it is empty")
        else:
            _add_named(inputs, path, namer, warn)
    if not (inputs.trace_files or inputs.traces or inputs.snapshots or inputs.logs):
        raise InputError(f"{paths[0]}: it has no port values or discovered links to analyse")
    return inputs


def _is_empty(path: Path) -> bool:
    with files.naming(path):
        return path.is_file() and not path.stat().st_size


def _add_named(inputs: InputFiles, path: Path, namer: Namer, warn: files.Warn) -> None:
    if path.is_dir() and (trace := _inside(path, "trace", warn)):
        inputs.topology = inputs.topology or _inside(path, "topology", warn)
        inputs.jobs = inputs.jobs or _inside(path, "jobs", warn)
        path = trace
    try:
        _add(inputs, path, namer, warn)
    except UnknownFormatError:
        if _TABLES.intersection(path.suffixes) and path.is_file():
            files.load_trace(path)  # This raises an error that names the missing column.
        if not path.is_dir() or not _add_folder(inputs, path, namer, warn):
            raise


def _add_archive(inputs: InputFiles, path: Path, namer: Namer, warn: files.Warn) -> None:
    """Add what an archive holds, under names such as `saved.tgz/ibstat.txt`."""
    folder, warnings = unpack(path)
    files.warn_about(path, warnings, warn)
    entry, first, first_log = only_entry(folder), len(inputs.snapshots), len(inputs.logs)

    def shown(text: str) -> str:
        return text.replace(str(folder if entry == folder else entry.parent), str(path))

    try:
        _add_named(inputs, entry, namer, lambda text: warn(shown(text)))
    except InputError as error:
        raise type(error)(shown(str(error))) from None
    added: list[Capture | Log] = [*inputs.snapshots[first:], *inputs.logs[first_log:]]
    for each in added:
        each.path = Path(shown(str(each.path)))


def _inside(folder: Path, stem: str, warn: files.Warn) -> Path | None:
    with files.naming(folder):
        found = sorted(folder.glob(f"{stem}.*"), key=lambda path: (-path.stat().st_mtime, path))
    for other in found[1:]:
        warn(f"{other}: skipped, since {found[0].name} is newer")
    return found[0] if found else None


def _add_folder(inputs: InputFiles, folder: Path, namer: Namer, warn: files.Warn) -> bool:
    """Add a folder's entries, and return whether any was recognised."""
    paths, unknown = entries(folder), []
    for path in paths:
        try:
            _add(inputs, path, namer, warn)
        except (UnknownFormatError, ArchiveError) as error:
            # A symbolic link could lead back to a parent folder.
            if path.is_symlink() or not (path.is_dir() and _add_folder(inputs, path, namer, warn)):
                unknown.append(f"{path}: skipped: {str(error).removeprefix(f'{path}: ')}")
    if len(unknown) == len(paths):
        return False
    for warning in unknown:
        warn(warning)
    return True


def _add(inputs: InputFiles, path: Path, namer: Namer, warn: files.Warn) -> None:
    if is_archive(path):
        _add_archive(inputs, path, namer, warn)
        return
    if is_trace(path):
        inputs.trace_files.append(path)
        return
    whole = inspect(path, time.time(), namer, True, inputs.log_reader, inputs.cable_list)
    parts = [x for x in whole.parts or [whole] if x.format != LOG]
    if log := whole.log:
        inputs.logs.append(log)
        if log.is_job and not log.has_prompts:
            files.warn_about(path, [files.CUT_SHORT] * log.is_cut, warn)
            if parts:
                warn(f"{path}: skipped its {whole.format} data, as a job's output is not trusted")
            return
    for contents in parts:
        _add_contents(inputs, path, contents, warn)
    # Plans and jobs give their warnings when they are loaded.
    if whole.parts or path not in (inputs.topology, inputs.jobs):
        files.warn_about(path, [x for x in whole.warnings if NOT_COMPARED not in x], warn)


def _add_contents(inputs: InputFiles, path: Path, contents: Contents, warn: files.Warn) -> None:
    if trace := contents.trace:
        if not any(trace.known(name).any() for name in (*trace.counters, *trace.gauges)):
            raise InputError(f"{path}: it has a header, but no values")
        inputs.traces.append(trace)
    elif contents.format == "topology" and not inputs.topology:
        inputs.topology = path
    elif (contents.format == "jobs" or contents.jobs) and not inputs.jobs:
        inputs.jobs = path
    elif contents.format == "hosts" and not inputs.hosts:
        inputs.hosts = path
    elif contents.format == "dump_fts" and not inputs.routes:
        inputs.routes = path
    elif (contents.ports or contents.zeros) and not contents.format.endswith("topology"):
        inputs.snapshots.append(Capture(path, contents, modified_at(path)))
    else:
        warn(f"{path}: skipped its {contents.format} data, which is not a snapshot of ports")
