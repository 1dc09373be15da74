"""Reads a pasted terminal, which may hold several tools, hosts and times."""

from collections import Counter
from dataclasses import replace
from functools import partial

from fabwatch.formats import terminal
from fabwatch.formats.infiniband import saved
from fabwatch.formats.line_prefixes import TASK, with_plain_prefixes
from fabwatch.formats.logs.recognise import recognise
from fabwatch.formats.terminal import Part
from fabwatch.formats.tool_marks import LOGS, MARKS
from fabwatch.model.topology import Port
from fabwatch.offline.inspection import tables
from fabwatch.offline.inspection.contents import HOST, PLACEHOLDERS, Contents, InputFile
from fabwatch.offline.inspection.many_hosts import placed, read_many_hosts
from fabwatch.offline.inspection.merge import merge_parts
from fabwatch.offline.inspection.port_names import renamed
from fabwatch.offline.inspection.readers import READERS
from fabwatch.offline.verdict import MAY_BE_MISSING
from fabwatch.util.errors import ParseError
from fabwatch.util.units import plural

_MAX_NAMED = 20


def read_paste(file: InputFile) -> Contents | None:
    """Return None for one tool's output, and for a file of which no part is read."""
    if not terminal.may_be_paste(head := with_plain_prefixes(file.head)):
        return None
    # A large file is loaded only if its start shows that it is a tool's output.
    if not isinstance(file.data, bytes):
        tools = {part.tool for part in terminal.split(head)} & MARKS.keys()
        if len(tools) < 2 and not saved.recognise(head):
            return None
    parts = terminal.split(with_plain_prefixes(file.text()))
    if len(parts) < 2 and head == file.head:
        return None
    found: list[tuple[Part, Contents]] = []
    warnings: list[str] = []
    errors, unread = [], []
    for part in (x for x in parts if x.tool not in LOGS):  # The whole file is scanned for these.
        try:
            contents = _read(file.holding(part.text))
        except ParseError as error:
            place, message = placed(str(error), part.numbers)
            errors.append((place or f"line {part.numbers[0]}: ") + message)
            continue
        if not contents:
            unread += [part] * (bool(part.tool) or not recognise(part.text))
            continue
        warnings += ("".join(placed(x, part.numbers)) for x in contents.warnings)
        for each in contents.parts or [contents]:  # A parallel shell may have run several tools.
            each.taken_at = part.time or each.taken_at
            # A port that a second run leaves out may not have been asked about.
            each.partial |= part.is_repeat
            each.warnings = ["".join(placed(x, part.numbers)) for x in each.warnings]
            found.append((part, each))
    if not found:
        if errors:
            raise ParseError(errors[0])
        return None
    warnings += (f"{x}. That output is skipped, so ports {MAY_BE_MISSING}" for x in errors)
    warnings += (part.as_skipped() for part in unread[:_MAX_NAMED])
    if more := unread[_MAX_NAMED:]:
        warnings.append(f"skipped {plural(len(more), 'more part')} from line {more[0].numbers[0]}")
    failed = {part.host for part in unread if MAY_BE_MISSING in part.as_skipped()}
    warnings += _unnamed_hosts(file, found)
    return merge_parts(_on_their_hosts(found, failed - {None}), warnings)


def _unnamed_hosts(file: InputFile, found: list[tuple[Part, Contents]]) -> list[str]:
    """Keep apart the machines that the paste does not name, and return the warnings."""
    guids: dict[tuple[str | None, str], int] = {}
    shared = {
        part.host
        for part, contents in found
        for port, guid in contents.port_guids.items()
        if port.node in PLACEHOLDERS and guids.setdefault((part.host, port.port), guid) != guid
    }
    runs = Counter[tuple[str | None, str]]()
    reasons = []
    for part, contents in found:
        if part.host in shared and _is_local(contents):
            runs[part.host, part.tool] += 1
            part.host = f"{part.host or HOST}-run{runs[part.host, part.tool]}"
            reasons.append("one port has several GUIDs, so each run is taken as another host's")
        elif any(node.name.startswith(TASK) for node in contents.nodes):
            reasons.append("srun -l numbers tasks, and does not name their hosts")
        else:
            continue
        contents.set_apart(file.path)
    return [
        f"{x}. Hosts {MAY_BE_MISSING}, and are compared with no other file; use pdsh or clush"
        for x in dict.fromkeys(reasons)
    ]


def _read(file: InputFile) -> Contents | None:
    readers = (x.try_read for x in READERS if x.read is not tables.read_table)
    return next(filter(None, (read(file) for read in (read_many_hosts, *readers))), None)


def _on_their_hosts(found: list[tuple[Part, Contents]], failed: set[str | None]) -> list[Contents]:
    """Name ports after the host in their prompt, if the file is about more than one machine."""
    hosts = {part.host for part, contents in found if _is_local(contents)} | failed
    others = {node.name for _, contents in found for node in contents.nodes}
    if len(hosts) < 2 and hosts.isdisjoint(others) and not any(x.names_hosts for _, x in found):
        return [contents for _, contents in found]
    return [
        replace(renamed(contents, partial(_on_host, part.host)), names_hosts=True)
        if part.host and _is_local(contents)
        else contents
        for part, contents in found
    ]


def _is_local(contents: Contents) -> bool:
    return any(port.node in PLACEHOLDERS for port in contents.ports)


def _on_host(host: str, port: Port) -> Port:
    return port._replace(node=host) if port.node in PLACEHOLDERS else port
