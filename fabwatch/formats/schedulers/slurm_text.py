"""Slurm's text formats: squeue, sacct, sinfo and `scontrol show job`."""

import re
from dataclasses import replace
from itertools import accumulate, chain

from fabwatch.formats import hostlist
from fabwatch.formats.schedulers import slurm_columns, slurm_fields
from fabwatch.formats.schedulers.listing import Entry, Listing, Phase, SlurmNode
from fabwatch.formats.schedulers.slurm_columns import Cell
from fabwatch.formats.schedulers.slurm_fields import (
    gpus_in,
    optional,
    parse_hosts,
    parse_time,
)
from fabwatch.formats.text import at_line, without_prompts
from fabwatch.model.job import Job, Outcome
from fabwatch.util.errors import ParseError
from fabwatch.util.units import list_some

SINFO_FORMAT = "%N %T"

# Meta's GPU cluster monitor, gcm, saves these fields with no header. Its versions add more.
_GCM_SEPARATOR = "|#"
_GCM_COLUMNS = {
    "TRES_PER_NODE": 0,
    "JOBID": 2,
    "RAW_JOBID": 3,
    "NAME": 4,
    "STATE": 9,
    "USER": 10,
    "NODELIST": 15,
    "START_TIME": 18,
    "COMMENT": 23,
    "PARTITION": 24,
    "TRES_ALLOC": 28,
}
_GCM_ROW = re.compile(r"\s*(?:[^|\n]*\|#){2}[0-9][^|\n]*\|#[0-9]+\|#")
_SYNONYMS = {"ST": "STATE", "NODELIST(REASON)": "NODELIST", "GRES": "TRES_PER_NODE"}
_SACCT_COLUMNS = {
    "JobID": "JOBID",
    "JobName": "NAME",
    "State": "STATE",
    "NodeList": "NODELIST",
    "Start": "START_TIME",
    "End": "END_TIME",
    "AllocTRES": "TRES_ALLOC",
    "Partition": "PARTITION",
    "Comment": "COMMENT",
    "User": "USER",
}
_GPU_COLUMNS = ("TRES_ALLOC", "TRES_PER_JOB", "TRES_PER_NODE")
_HEADER_WITHIN = 10  # Lines. A prompt may come first, and `squeue --long` prints the date.
# `reboot` hides a drain. On a busy node, `$` marks maintenance and `^` a reboot under way.
_OUT_OF_SERVICE = re.compile(r"down|drain|fail|inval|maint|reboot|.*[$^]", re.IGNORECASE)
_NODE_STATE = re.compile(r"^   State=(\S+)", re.MULTILINE)
# The first line of a reason ends with [USER@TIME], and any others are indented further.
_NODE_REASON = re.compile(
    r"^   Reason=(.*?)(?: \[([^][]*)@[^][]*\])?$((?:\n {4}.*)*)", re.MULTILINE
)
_RECORD = re.compile(r"^(?=[ \t]*JobId=[0-9])", re.MULTILINE)
_FIELD = re.compile(r"(?<!\S)([A-Za-z_]+)=(\S*)")
_HOSTS = re.compile(r"(?<!\S)NodeList=(\S+)")
_DETAIL = re.compile(r"(?<!\S)Nodes=(\S+) +CPU_IDs=\S* +Mem=\S* +GRES(?:_IDX)?=(\S*)")
# Text that users choose may hold spaces, and even what looks like a field.
_TITLE = re.compile(r"(?<!\S)(?:Job)?Name=(.*?)(?= UserId=|$)", re.MULTILINE)
_COMMENT = re.compile(r"^[ \t]*Comment=(.*)|(?<!\S)Comment=(.*?)(?= [A-Z]\w+=|$)", re.MULTILINE)
_STATED = re.compile(r"(gpu[^,()]*:[0-9]+)\(IDX:[0-9,-]+\)")
_NONE = "No jobs in the system"


def recognise(head: str) -> bool:
    return bool(
        _GCM_ROW.match(without_prompts(head[:10_000])) or _header(head.split("\n", _HEADER_WITHIN))
    )


def parse_jobs(text: str) -> Listing:
    """Parse a table of jobs. A job whose id or hosts were cut is left out, with a warning."""
    rows = _rows(text)
    hostlist.check_total((f"line {number}", row["NODELIST"].text) for number, row in rows.items())
    is_accounted = any("gpu" in x["TRES_ALLOC"].text for x in rows.values() if "TRES_ALLOC" in x)
    entries, left_out = [], []
    uncounted: dict[str, list[str]] = {}  # By the reason.
    for number, row in rows.items():
        if row["JOBID"].is_cut or _is_cut_list(row["NODELIST"]):
            left_out.append(row["JOBID"].text[:80])
            continue
        with at_line(number):
            entries.append(entry := _entry({name: _known(name, x) for name, x in row.items()}))
        if entry.job.nodes and not entry.job.gpus and (reason := _why_uncounted(row, is_accounted)):
            uncounted.setdefault(reason, []).append(entry.job.name)
    is_sacct_cut = "NodeList" in text and "|" not in text
    remedy = "use sacct -P" if is_sacct_cut else "use squeue --json"
    warnings = [
        f"the number of GPUs is unknown for {_jobs(jobs)}, since {reason}; {remedy}"
        for reason, jobs in uncounted.items()
    ]
    if left_out:
        cause = "since the id or the list of hosts was cut to fit its column"
        warnings.append(f"left out {_jobs(left_out)}, {cause}; {remedy}")
    return Listing(entries, warnings, frozenset(chain(*uncounted.values())))


def _rows(text: str) -> dict[int, dict[str, Cell]]:
    lines = without_prompts(text).split("\n")
    first, separator, names = _header(lines) or (0, _GCM_SEPARATOR, _gcm_names(lines))
    header, rows = lines[first - 1] if first else "", {}
    rule = next((x for x in lines[first : first + 1] if slurm_columns.RULE.fullmatch(x)), None)
    for number, line in enumerate(lines[first:], first + 1):
        if not line.strip() or line.startswith(("--", "==", "##")):  # Rules and headings.
            continue
        if line.startswith("CLUSTER: "):  # Job ids and host names may repeat in the next one.
            raise ParseError("a second cluster starts here; give squeue -M one cluster", number)
        if separator:
            cells = slurm_columns.separated(line, header, separator)
        elif rule:
            cells = slurm_columns.ruled(line, rule)
        else:
            cells = slurm_columns.aligned(line, header, names)
        if len(cells) != len(names):
            raise ParseError(f"expected {len(names)} fields, got {len(cells)}; use --json", number)
        row = dict(zip(names[::-1], cells[::-1], strict=True))  # Of like names, the first counts.
        if not rule:  # squeue's ids often fill their column, and a cut one still names its job.
            row["JOBID"] = Cell(row["JOBID"].text)
        if "." not in row["JOBID"].text:  # An id with a dot is a step of the job above.
            rows[number] = row
    return rows


def _is_cut_list(hosts: Cell) -> bool:
    text = hosts.text
    if text.startswith("(") or not optional(text):
        return False
    is_open = text.count("[") > text.count("]") or text.endswith((",", "+", "..."))
    return is_open or (hosts.is_cut and not text.endswith("]"))


def _known(name: str, cell: Cell) -> str:
    """Keep what is certain of a cut cell: a list's whole items, or the start of a word."""
    if cell.is_cut and name in _GPU_COLUMNS:
        return cell.text.rpartition(",")[0]
    if cell.is_cut and name == "USER":  # What is left may be another user's name.
        return ""
    if cell.is_cut and name.endswith("_TIME") and len(cell.text) < len("2026-01-31T14:00:00"):
        return ""
    return cell.text.removesuffix("+") if name == "STATE" else cell.text


def _why_uncounted(row: dict[str, Cell], is_accounted: bool) -> str | None:
    """Say why a job that shows no GPUs may have some."""
    cells = [row[name] for name in _GPU_COLUMNS if name in row]
    if not cells:
        return "the file has no column for GPUs"
    if any(cell.is_cut for cell in cells):
        return "the list of resources was cut to fit its column"
    if is_accounted or {"TRES_PER_JOB", "TRES_PER_NODE"} <= row.keys():
        return None
    if "TRES_ALLOC" in row:
        return "no job's allocation lists a GPU, as when AccountingStorageTRES lacks gres/gpu"
    return "%b leaves out --gpus, and tres-per-job leaves out --gres"


def _jobs(names: list[str]) -> str:
    return f"job{'s' * (len(names) > 1)} {list_some(names)}"


def parse_unschedulable(text: str) -> frozenset[str]:
    """List the out-of-service hosts in sinfo's output for SINFO_FORMAT, with no header."""
    hosts: set[str] = set()
    lists = {}
    for number, line in enumerate(text.splitlines(), 1):
        if len(cells := line.split()) > 2:
            raise ParseError(f"expected hosts and a state, got {line[:80]!r}", number)
        if len(cells) == 2 and _OUT_OF_SERVICE.match(cells[1]):
            lists[number] = cells[0]
    hostlist.check_total((f"line {number}", listed) for number, listed in lists.items())
    for number, listed in lists.items():
        with at_line(number):
            hosts.update(parse_hosts(listed))
    return frozenset(hosts)


def parse_nodes(text: str) -> dict[str, SlurmNode]:
    """Parse the output of `scontrol show node`."""
    nodes = {}
    for record in re.split(r"^NodeName=", text, flags=re.MULTILINE)[1:]:
        if not (state := _NODE_STATE.search(record)):
            raise ParseError(f"expected a State for node {record[:40]!r}")
        found = _NODE_REASON.search(record)
        reason, user = (found[1] + found[3], found[2] or "") if found else ("", "")
        nodes[record.split()[0]] = SlurmNode(tuple(re.findall(r"\w+", state[1])), reason, user)
    return nodes


def _header(lines: list[str]) -> tuple[int, str | None, list[str]] | None:
    """Find the header, and return its line number, separator and column names."""
    for number, line in enumerate(lines[:_HEADER_WITHIN], 1):
        separator = next((each for each in (_GCM_SEPARATOR, *"|,;\t") if each in line), None)
        known = _SYNONYMS | _SACCT_COLUMNS
        names = [known.get(name, name) for name in map(str.strip, line.split(separator))]
        if {"JOBID", "STATE", "NODELIST"} <= set(names):
            return number, separator, names
    return None


def _gcm_names(lines: list[str]) -> list[str]:
    width = len(next(filter(str.strip, lines), "").split(_GCM_SEPARATOR))
    names = {place: name for name, place in _GCM_COLUMNS.items()}
    return [names.get(place, "") for place in range(max(width, max(names) + 1))]


def _entry(row: dict[str, str]) -> Entry:
    name, nodes = row["JOBID"], row["NODELIST"]
    if not name[:1].isdecimal():
        raise ParseError(f"expected a job id, got {name[:80]!r}")
    hosts = () if nodes.startswith("(") else parse_hosts(nodes)
    allocated, per_job, per_node = (row.get(column, "") for column in _GPU_COLUMNS)
    job = Job(
        name,
        hosts,
        slurm_fields.count_gpus(0, allocated, per_job, per_node, len(hosts)),
        parse_time(row.get("START_TIME", "")),
        parse_time(row.get("END_TIME", "")),
        title=optional(row.get("NAME")),
        alias=None if row.get("RAW_JOBID") == name else row.get("RAW_JOBID"),
        partition=optional(row.get("PARTITION")),
        comment=optional(row.get("COMMENT")),
        user=slurm_fields.user_name(row.get("USER")),
    )
    if row["STATE"] == "REQUEUED" and hosts and job.start and job.end:  # From sacct --duplicates.
        return Entry(replace(job, outcome=Outcome.REQUEUED), Phase.ENDED)
    return slurm_fields.entry(job, row["STATE"].split()[:1])  # sacct adds "by UID".


def recognise_scontrol(head: str) -> bool:
    return bool(_RECORD.search(head)) or head.strip() == _NONE


def parse_scontrol(text: str) -> Listing:
    before, *records = _RECORD.split(text)
    entries: list[Entry] = []
    warnings: list[str] = []
    lines = accumulate((x.count("\n") for x in records), initial=before.count("\n") + 1)
    placed = list(zip(lines, records, strict=False))
    hostlist.check_total(
        (f"line {line}", hosts) for line, record in placed for hosts in _HOSTS.findall(record)
    )
    for line, record in placed:
        with at_line(line):
            entries.append(_scontrol_entry(record, warnings))
    return Listing(entries, warnings)


def _scontrol_entry(record: str, warnings: list[str]) -> Entry:
    title, comment = _TITLE.search(record), _COMMENT.search(record)
    fields = dict(reversed(_FIELD.findall(_TITLE.sub("", record, count=1))))  # The first wins.
    name = fields["JobId"]
    for key in ("JobState", "NodeList", "MinCPUsNode"):  # MinCPUsNode is printed after the GPUs.
        if key not in fields:
            raise ParseError(f"job {name} has no {key}; is the file cut off?")
    hosts, details = parse_hosts(fields["NodeList"]), _DETAIL.findall(record)
    detailed = sum(hostlist.count(optional(nodes) or "") * gpus_in(gres) for nodes, gres in details)
    for found in (each for _, gres in details for each in _STATED.finditer(gres)):
        if gpus_in(found[0]) != gpus_in(found[1]):
            warnings.append(f"job {name}: the count in {found[0]} does not match its indices")
    gpus = slurm_fields.count_gpus(
        detailed,
        fields.get("AllocTRES") or fields.get("TRES", ""),
        fields.get("TresPerJob", ""),
        fields.get("TresPerNode", ""),
        len(hosts),
    )
    job = Job(
        name,
        hosts,
        gpus,
        parse_time(fields.get("StartTime", "")),
        parse_time(fields.get("EndTime", "")),
        title=optional(title[1].strip()) if title else None,
        alias=_alias(fields),
        partition=optional(fields.get("Partition")),
        comment=optional((comment[1] or comment[2] or "").strip()) if comment else None,
        user=slurm_fields.user_name(fields.get("UserId", "").partition("(")[0]),
    )
    return slurm_fields.entry(job, [fields["JobState"]])


def _alias(fields: dict[str, str]) -> str | None:
    if "ArrayJobId" in fields and fields.get("ArrayTaskId", "").isdecimal():
        return f"{fields['ArrayJobId']}_{fields['ArrayTaskId']}"
    return f"{fields['HetJobId']}+{fields.get('HetJobOffset', 0)}" if "HetJobId" in fields else None
