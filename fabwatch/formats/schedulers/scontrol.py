"""The text of `scontrol show job`, with or without `--details` and `--oneliner`."""

import re
from itertools import accumulate

from fabwatch.formats import hostlist
from fabwatch.formats.schedulers import slurm_fields
from fabwatch.formats.schedulers.listing import Entry, Listing
from fabwatch.formats.schedulers.slurm_fields import gpus_in, optional, parse_hosts, parse_time
from fabwatch.formats.text import at_line
from fabwatch.model.job import Job
from fabwatch.util.errors import ParseError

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
    return bool(_RECORD.search(head)) or head.strip() == _NONE


def parse_jobs(text: str) -> Listing:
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
            entries.append(_entry(record, warnings))
    return Listing(entries, warnings)


def _entry(record: str, warnings: list[str]) -> Entry:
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
    )
    return slurm_fields.entry(job, [fields["JobState"]])


def _alias(fields: dict[str, str]) -> str | None:
    if "ArrayJobId" in fields and fields.get("ArrayTaskId", "").isdecimal():
        return f"{fields['ArrayJobId']}_{fields['ArrayTaskId']}"
    return f"{fields['HetJobId']}+{fields.get('HetJobOffset', 0)}" if "HetJobId" in fields else None
