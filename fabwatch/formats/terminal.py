"""Splits a pasted terminal into the output of each tool, host and time.

Prompts divide it where there are any. Otherwise a tool's output runs until another's begins.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from itertools import chain, groupby

from fabwatch.formats import hostlist
from fabwatch.formats.infiniband.transcript import split_tool_errors
from fabwatch.formats.logs.times import read_zone
from fabwatch.formats.parallel_shell import BLOCK_HEADER, HOSTS
from fabwatch.formats.shell import join_continued
from fabwatch.formats.text import HEAD_BYTES, PROMPT, TOOL
from fabwatch.formats.tool_marks import ALL_MARKS, LOGS, MARKS, OWN_LINES, PCI_ADDRESS, advice
from fabwatch.util.hostnames import short_host

PARALLEL = "parallel shell"

_ANY_MARK = "|".join(MARKS.values())
# A bare `#` also starts comments, so what follows it must look like a command.
_ROOT_COMMAND = (
    r"(?:sudo )?(?:[a-z][\w./-]* -|for \w+ in |"
    rf"(?:ib[a-z_0-9]{{4,}}|{TOOL}|date|ssh|exit|logout|kubectl|cat|ls)\b)"
)
_HOST = (
    r"(?!(?i:mlx|eth|en[opsx]|ib[ps]?\d|bond|swp|roce|rdma|efa|cxi|hca|nic|lid|port|rail|gpu\d\b"
    r"|(?:t|run|pass|iter|round|sample|step|test|dev)-?\d))[A-Za-z][A-Za-z-]*+\d[A-Za-z0-9.-]*+"
)
_DEVICE = rf"(?:mlx\d_|/dev/mst/|mt\d+_pci|{PCI_ADDRESS})"
_EVENTS = {
    "block": BLOCK_HEADER,
    PARALLEL: rf"(?<![ \t]){HOSTS}: [ \t]*+(?:{_ANY_MARK}).*(?=\n{HOSTS}:)",
    "ansible": r"[\w.-]++ \| [A-Z]++!? (?:\| rc=-?\d+ >>|=> \{)",
    **ALL_MARKS,
    "prompt": rf"(?:{PROMPT}|\$|(?<![ \t])\+(?= [a-z])|#(?= {_ROOT_COMMAND}))(?: .*)?$",
    "date": r"(?:\w{3} \w{3} [ \d]\d [\d:]{8}(?: [AP]M)?(?: [A-Z]{3,5})? \d{4}"
    r"|\d{4}-\d\d-\d\d[T ][\d:]{8}(?:Z|[+-][\d:]{4,5})?)[ \t]*$",
    "host": rf"[-=#*]{{2,}}+>? ?(?i:(?:host|node):? )?{_HOST}[-=#*<: ]*$"
    rf"|(?:[-=#*]++>? ?)?{_HOST}[ :]+{_DEVICE}[\w./]*[-=#*<: ]*$"
    rf"|{_HOST}:?(?=\n\s*+(?:{_ANY_MARK}))",
}
_NAMES = list(_EVENTS)
_HOST_EVENT = (
    "(?m)^[ \t]*+(?=.)(?:"
    + "|".join(f"(?P<{x}>{_EVENTS[x]})" for x in ("block", "ansible", "prompt"))
    + rf"|[-=#*]*+>? ?(?i:(?:host|node):? )?(?P<host>{_HOST})(?:/\S+ <==|[-=#*<: ]*)$)"
)
_EVENT = re.compile(
    r"^[ \t]*+(?=.)(?:"
    + "|".join(f"(?P<e{at}>{x})" for at, x in enumerate(_EVENTS.values()))
    + ")",
    re.MULTILINE,
)
_AT_PROMPT = re.compile(rf"\s*({PROMPT}|\S) ?(.*)")
_PROMPT_HOST = re.compile(r"@([\w.-]+)|^(?!\d+:)([\w.-]+):|^(?!\w*sh-)([a-z][\w.-]*\d)[#$%>]")
# A command that runs on one other machine, and the rest of its line.
_REMOTE = re.compile(
    r"\b(?:ssh(?: -[bcilopFJLR] ?\S+| -\w+)*+ (?:\S+@)?|srun\b.*? (?:-w ?|--nodelist[= ])"
    r"|(?:kubectl|oc)\b.*? (?:exec|debug)(?: (?:-[cn]|--namespace|--container) \S+| -\S+)*+"
    r" (?:\w+/)?)(\w[\w.-]*+)(?!\S)(.*)"
)
_OPENS_SHELL = re.compile(r"(?:.* (?:\S*/)?(?:ba|z)?sh(?: -\w+)?)?\s*")
_HEADING = re.compile(
    r"\s*$|#|[-=*>_~]{2}|(?i:port|lid)[ :=-]*\d[\w /=:-]{0,20}$"
    rf"|(?!NIC\d)(?:\S+ ){{0,3}}\W?{_DEVICE}.{{0,60}}$"
    rf"|\s+(?:[-=#]{{2,}} )?{_DEVICE}[\w./]*[-=#: ]*$"
)
# These come before the output that they belong to.
_SCAN_ERROR = re.compile(r"ibwarn: |\S*(?:query_smp|ibnetdisc)\.c:\d+; |DR path ")
_OWN_LINES = {
    tool: re.compile(rf"{pattern}|{_HEADING.pattern}|{_SCAN_ERROR.pattern}|ibpanic: ")
    for tool, pattern in OWN_LINES.items()
}
_MAX_LINE = 400
_SAYS_NOTHING = re.compile(r"(?:date|hostname|echo|exit|logout|pwd|whoami)\b[^;|&]*")
# nvidia-smi prints its error for a lost GPU before or among the other GPUs' lines.
_SHARED = {"lost GPU": ("nvidia-smi nvlink", "nvidia-smi -q -x")}
# Several runs of these tools add up to one reading, as each covers a few ports or values.
_RUN_IN_PIECES = frozenset(
    (
        *(PARALLEL, "perfquery", "mlxlink", "sysfs", "rdma", "ethtool", "lldpctl", "sonic"),
        *(
            "lspci",
            "nvidia-smi nvlink",
            "amd-smi xgmi",
            "slingshot",
            "dump_fts",
            "ibswitches",
            "gnmi",
        ),
        *("kubectl", "topology.conf", "topology.yaml", *LOGS),
    )
)


@dataclass(slots=True)
class Part:
    """One tool's output on one host at one time, with the commands that printed it."""

    tool: str  # Empty if it has no line that is known.
    command: str
    host: str | None
    time: float | None
    is_repeat: bool  # The same tool ran on this host before.
    lines: list[str] = field(default_factory=list)
    numbers: list[int] = field(default_factory=list)  # Of its lines in the file.

    @property
    def text(self) -> str:
        return "\n".join(self.lines) + "\n"

    def as_skipped(self) -> str:
        """Word the warning for a part that no reader accepts."""
        rows = [x for x in zip(self.numbers, self.lines, strict=True) if x[1].strip()]
        output = (x for x in rows if not (x[1].startswith("$ ") or _HEADING.match(x[1])))
        number, first = next(output, rows[0])
        what = f"the output of {self.command[:80]!r}" if self.command else "some output"
        where = f" on {self.host}" if self.host else ""
        why = advice(self.text) or f"it begins {first.strip()[:80]!r}"
        return f"line {number}: skipped {what}{where}: {why}"


@dataclass(slots=True)
class _Section:
    start: int
    tool: str = ""
    prompt: int | None = None  # The line of its command.
    command: str = ""
    host: str | None = None
    shells: tuple[str | None, ...] = (None,)  # The host of each open shell, the innermost last.
    time: float | None = None
    label: str = ""  # The heading that names its port.
    rows: list[int] = field(default_factory=list)


def may_be_paste(text: str) -> bool:
    """A quick test, which spares a large table from being split."""
    return bool(_EVENT.search(text, 0, HEAD_BYTES))


def split(text: str) -> list[Part]:
    lines = (text := join_continued(text)).split("\n")
    sections = [x for x in _sections(text, lines) if _has_output(x, lines)]
    has_times = len({x.time for x in sections} - {None}) > 1
    # The first prompt is often not copied.
    first_host = next((x.shells[0] for x in sections if x.prompt is not None), None)
    parts: list[Part] = []
    latest: dict[tuple[str | None, str], tuple[Part, set[tuple[str, str]], set[int]]] = {}
    for each in sections:
        host = each.host or (first_host if each.prompt is None else None)
        time = each.time if has_times else None
        part, runs, prompts = latest.get((host, each.tool), (None, set(), set()))
        run = each.command, each.label
        is_new_run = bool(each.label) or (each.prompt is not None and each.prompt not in prompts)
        if (
            part is None
            or each.tool not in _RUN_IN_PIECES
            or time != part.time
            or (is_new_run and run in runs and each.tool not in LOGS)
        ):
            part = Part(each.tool, each.command, host, time, bool(part and each.tool))
            _, runs, prompts = latest[host, each.tool] = part, set(), set()
            parts.append(part)
        runs.add(run)
        if each.prompt is not None and each.prompt not in prompts:
            prompts.add(each.prompt)
            part.lines.append(f"$ {each.command}")
            part.numbers.append(each.prompt + 1)
        part.lines += (lines[row] for row in each.rows)
        part.numbers += (row + 1 for row in each.rows)
    return parts


def by_host(text: str) -> Iterator[tuple[tuple[str, ...], str]]:
    """Divide a log where a prompt, a heading or a block names other hosts. The lines stay whole."""
    section, start = _Section(0), 0
    hosts: tuple[str, ...] = ()
    for found in re.finditer(_HOST_EVENT, text):
        yield hosts, text[start : found.start()]
        start = found.end()
        if found["prompt"]:
            section = _at_prompt(section, 0, found["prompt"])
            hosts = (section.host,) if section.host else ()
        else:
            label = found["host"] or found[0].split()[bool(found["block"])]
            hosts = tuple(map(short_host, hostlist.expand(label)))
    yield hosts, text[start:]


def _has_output(section: _Section, lines: list[str]) -> bool:
    if section.tool:
        return True
    is_blank = all(_HEADING.match(lines[row]) for row in section.rows)
    output = (lines[row] for row in section.rows)
    is_greeting = _opens_shell(section.command) and not advice("\n".join(output))
    return not (is_blank or is_greeting or _SAYS_NOTHING.fullmatch(section.command))


def _events(text: str) -> Iterator[tuple[int, str]]:
    row = position = 0
    for found in _EVENT.finditer(text):
        row += text.count("\n", position, found.start())
        position = found.start()
        yield row, _NAMES[int((found.lastgroup or "")[1:])]


def _sections(text: str, lines: list[str]) -> list[_Section]:
    sections, logs = [_Section(0)], []
    omitted: set[int] = set()
    floor, in_block = 0, False  # No line above `floor` is the next section's heading.
    # An error can break a line in two, and its second half may look like another tool's.
    for row, event in _events(split_tool_errors(text)[0]):
        now, line = sections[-1], lines[row].strip()
        if in_block and event != "prompt":
            continue
        start = _top(lines, row, floor, event)
        following = replace(now, start=start, tool="", label="", rows=[])
        if event == "prompt":
            sections.append(_at_prompt(following, row, line))
            omitted.add(row)
            in_block = False
        elif event == "date":
            sections.append(replace(following, time=_time(line)))
            omitted.add(row)
        elif event == "ansible":
            sections.append(replace(following, host=short_host(line.split()[0])))
            omitted.add(row)
        elif event == "host":
            name = re.search(_HOST, re.sub(r"^\W*(?i:(?:host|node):? )?", "", line))
            following.label = line if re.search(_DEVICE, line) else ""
            following.host = name and short_host(name[0])
            if "ssh " not in now.command:
                following.shells = (*now.shells[:-1], following.host)
            sections.append(following)
            omitted |= set() if following.label else {row}
        elif event in LOGS:
            logs.append(replace(following, tool=event, prompt=None, command="", rows=[row]))
            omitted.add(row)
        else:
            in_block = in_block or event == "block"
            tool = PARALLEL if in_block else event
            label = _label(tool, lines[start : row + 1], now.command)
            if not now.tool or tool in _SHARED.get(now.tool, ()):
                now.tool, now.label = tool, now.label or label
            elif (
                label
                or _begins_another(tool, now.tool, line)
                or (tool == "ibstat" and lines[row] in lines[now.start : row])
            ):
                sections.append(replace(following, tool=tool, label=label))
        floor = row + 1
    for each, end in zip(sections, [*(x.start for x in sections[1:]), len(lines)], strict=True):
        each.rows = [row for row in range(each.start, end) if row not in omitted]
    return [*(x for each in sections for x in _without_strays(each, lines)), *logs]


def _without_strays(section: _Section, lines: list[str]) -> Iterator[_Section]:
    """Yield a section, and then any runs of its lines that are plainly not the tool's."""
    if section.tool.startswith("topology"):  # Its parser skips no headings.
        section.rows = [row for row in section.rows if not re.match(r"[-=*]{2}", lines[row])]
    runs = []
    if own := _OWN_LINES.get(section.tool):
        groups = groupby(section.rows, lambda row: bool(own.match(lines[row][:_MAX_LINE])))
        runs = [run for is_own, rows in groups if not is_own and len(run := list(rows)) > 1]
        strays = set(chain(*runs))
        section.rows = [row for row in section.rows if row not in strays]
    yield section
    yield from (replace(section, tool="", prompt=None, command="", rows=run) for run in runs)


def _begins_another(tool: str, current: str, line: str) -> bool:
    if tool == current:  # Each JSON document is read alone, but the rows of JSON Lines are not.
        return tool == "json" and not line.startswith('{"')
    return current not in _SHARED.get(tool, ())


def _top(lines: list[str], row: int, floor: int, event: str) -> int:
    """Find the first of the headings above a row."""
    while row > floor and (
        _HEADING.match(lines[row - 1])
        or (event.startswith("ib") and _SCAN_ERROR.match(lines[row - 1]))
    ):
        row -= 1
    return row


def _label(tool: str, lines: list[str], command: str) -> str:
    """Return what names a port, for the tools that read one at a time. It shows a second run."""
    *above, line = lines
    if tool != "mlxlink":
        return line if tool == "perfquery" and line.startswith("#") else ""
    asks_for_one = command.count(" -d") == 1 and "$" not in command
    if asks_for_one and line.startswith(("Operational Info", "{")):
        return command
    return " ".join(x for x in above if re.search(r"\d", x))


def _at_prompt(section: _Section, row: int, line: str) -> _Section:
    found = _AT_PROMPT.match(line[:2000])
    assert found
    shells = section.shells
    if _opens_shell(section.command):
        shells = (*shells, section.host)
    elif section.command.strip() in ("exit", "logout"):
        shells = shells[:-1] or (None,)
    if named := _PROMPT_HOST.search(found[1]):
        shells = (*shells[:-1], short_host(named[named.lastindex or 1]))
    remote = _REMOTE.search(found[2])
    host = short_host(remote[1]) if remote and not _REMOTE.search(remote[2]) else shells[-1]
    return replace(section, prompt=row, command=found[2], host=host, shells=shells)


def _opens_shell(command: str) -> bool:
    return bool((remote := _REMOTE.search(command)) and _OPENS_SHELL.fullmatch(remote[2]))


def _time(line: str) -> float | None:
    """Read what `date` prints. A zone whose name is ambiguous or unknown is taken as UTC."""
    with suppress(ValueError, OverflowError):
        if line[0].isdigit():
            moment = datetime.fromisoformat(line)
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
        words = [x for x in line.split()[1:] if not (x.isupper() and len(x) > 2)]
        zone = next(filter(None, map(read_zone, line.split())), UTC)
        clock = "%I:%M:%S %p" if len(words) > 4 else "%H:%M:%S"
        moment = datetime.strptime(" ".join(words), f"%b %d {clock} %Y").replace(tzinfo=zone)
        return moment.timestamp()
    return None


def output_of(text: str, tools: tuple[str, ...]) -> str:
    """Return the last output of the first of these tools that a paste holds, or else all of it."""
    parts = split(text) if may_be_paste(text) else []
    found = (x for tool in tools for x in reversed(parts) if x.tool == tool)
    if len(parts) < 2 or not (part := next(found, None)):
        return text
    kept = dict(zip(part.numbers, part.lines, strict=True))
    return "\n".join(kept.get(number, "") for number in range(1, max(kept) + 1)) + "\n"
