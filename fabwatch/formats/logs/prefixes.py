"""Takes off what syslog, the journal, dmesg or a job's launcher put before a message."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import tzinfo

from fabwatch.formats.logs.times import TIME, plausible, read_time, time_in

_HOST = r"[A-Za-z0-9][\w.:-]{0,252}(?<!:)"
_FIRST_USER_ID = 1000
_MAX_PREFIX = 400
_TAG = r"(?P<tag>[A-Za-z/][\w./#@-]*+)(?P<pid>\[\d+\])?"
_IOS_XR = r"(?:RP|LC)/\d+/\w+/CPU\d+:"
_LABELS = (  # Of srun -l, torchrun, mpirun, kubectl --prefix and Ray.
    r"(?P<label>(?:\d{1,6}: +|\[[a-z_]+\d+\]: ?|\[\d+,\d+\]<std...>: ?|\[pod/\S+\] "
    r"|\(\w[^()]* pid=[^()]*\) )+)"
)
_UPTIME = re.compile(
    r"\[ *(?P<uptime>\d{1,9}\.\d+)(?: +<[ \d.]+>)?[ *]*\] *(?:\[ *[TC]\d+\] *)?", re.ASCII
)

# Each is tried once, in this order, where the one before it ended.
_BEFORE_TAG = tuple(
    re.compile(pattern, re.ASCII)
    for pattern in (
        # A quotation, or grep's file name and line number.
        r"(?:> *)+|(?:[\w./-]*(?:\.log|\.out|\.err|messages|syslog)[\w.-]*+:)?(?:\d+:(?!\d))?(?! )",
        _LABELS,
        r"(?!nvidia-nvswitch|slurmstepd|rank)(?P<host>(?=[\w.-]*\d)[A-Za-z][\w.-]*): +",  # pdsh
        r"<(?P<priority>\d{1,3})>(?:1 |\d+: )?",
        r"(?P<priority>\d{1,4}),\d+,(?P<microseconds>\d{1,18}),[^;]*;",  # /dev/kmsg
        r"kern +:\w+ *: ",  # dmesg -x
        rf"(?:(?P<host>[\w.-]+) )?{_IOS_XR}",
        rf"\[?{TIME}\]?(?: ?:)? *",
        r"\[?(?P<seconds>\d{10}\.\d{1,9})\]? +",  # UCX, NCCL and journalctl -o short-unix.
        r"(?P<label>std(?:out|err) [FP] )",  # A container's log.
        _UPTIME.pattern,
        # dmesg -H, or dmesg -T in another language.
        r"\[(?: *\+\d+\.\d+|[^\[\]]{3,20} \d\d:\d\d[^\[\]]{0,12})\] +",
    )
)
# The first that matches is taken.
_TAGS = tuple(
    re.compile(pattern, re.ASCII)
    for pattern in (
        # RFC 3164, where SONiC and BusyBox add a level, and journalctl may leave out the host.
        rf"(?:(?P<host>{_HOST}) )??"
        rf"(?:(?:DEBUG|INFO|NOTICE|WARNING|ERR|CRIT|ALERT|kern\.[a-z]+) )?{_TAG}: +",
        # RFC 5424.
        rf"(?:-|(?P<host>{_HOST})) (?P<tag>\S+) (?:-|\d+) (?:-|(?P<id>\w+)) "
        r"(?:-|(?:\[(?:[^\]\\]|\\.)*+\])++) +\ufeff?",
        # NX-OS has no tag. As rsyslog writes its lines and IOS XR's, they have a second time.
        rf"(?P<host>{_HOST}) (?:: \d{{4}} [\w :.]{{15,40}})?(?=%)",
        rf"(?P<host>{_HOST}) (?:\d+: )?(?:\S+ )?{_IOS_XR}[\w :.]{{15,40}}: {_TAG}: ",
        rf"(?P<host>{_HOST}) {_TAG} +",  # RFC 5424, as rsyslog writes it.
    )
)
_OWN_TIME = re.compile(rf"^\[?{TIME}\]? +", re.ASCII)  # Of a log file that is sent on to syslog.
_REPEATED = re.compile(r"message repeated (\d{1,9}) times: \[ ?(.*)\]$", re.ASCII)  # rsyslog


@dataclass(slots=True)
class Record:
    text: str
    message: str
    time: float | None = None
    uptime: float | None = None
    host: str | None = None
    tag: str | None = None
    is_users: bool = False  # The prefix shows that a user's program wrote it.
    count: int = 1
    year_is_guessed: bool = False


def read_records(text: str, now: float, zone: tzinfo | None) -> Iterator[Record]:
    """Yield a line without a syslog tag and then with one, since `NVRM: ` looks like a tag."""
    if text.startswith("{") and (entry := _from_json(text, now, zone)):
        yield entry
        return
    record, at, facility = Record(text, text), 0, 0
    for prefix in _BEFORE_TAG:
        if not (found := prefix.match(text, at, at + _MAX_PREFIX)):
            continue
        at, parts = found.end(), found.groupdict()
        record.host = parts.get("host") or record.host
        record.is_users |= "label" in parts
        if "clock" in parts:
            record.time = read_time(found, now, zone)
            record.year_is_guessed = not any(found.group("date", "year1", "year2", "year3"))
        elif "seconds" in parts:
            record.time = plausible(float(parts["seconds"]))
        elif "uptime" in parts:
            record.uptime = float(parts["uptime"])
        elif "microseconds" in parts:
            record.uptime = int(parts["microseconds"]) / 1e6
            record.is_users |= int(parts["priority"]) >> 3 != 0
        elif "priority" in parts:
            facility = int(parts["priority"]) >> 3
    record.message = text[at:]
    yield record
    if found := next(filter(None, (tag.match(text, at) for tag in _TAGS)), None):
        yield _tagged(record, found, facility)


def _tagged(untagged: Record, found: re.Match[str], facility: int) -> Record:
    parts, message = found.groupdict(), found.string[found.end() :]
    record = replace(untagged, host=parts["host"] or untagged.host, tag=parts.get("tag"))
    if record.tag == "kernel":  # It has no process id, and only it can use facility 0.
        record.is_users |= bool(parts.get("pid") or facility)
    if repeated := _REPEATED.match(message):
        record.count, message = max(1, int(repeated[1])), repeated[2]
    message = _OWN_TIME.sub("", message)
    if uptime := _UPTIME.match(message):
        record.uptime, message = float(uptime["uptime"]), message[uptime.end() :]
    record.message = f"{parts['id']}: {message}" if parts.get("id") else message
    return record


def _from_json(text: str, now: float, zone: tzinfo | None) -> Record | None:
    """Read an entry of `journalctl -o json`, or of Docker's log."""
    try:
        entry = {key: value for key, value in json.loads(text).items() if isinstance(value, str)}
        if "MESSAGE" not in entry:
            time = time_in(entry["time"], now, zone)
            return Record(entry["log"], entry["log"].strip(), time, is_users=True)
        message = _OWN_TIME.sub("", entry["MESSAGE"].strip())
        record = Record(entry["MESSAGE"], message, host=entry.get("_HOSTNAME"))
        if micros := entry.get("_SOURCE_REALTIME_TIMESTAMP") or entry.get("__REALTIME_TIMESTAMP"):
            record.time = plausible(int(micros) / 1e6)
        if micros := entry.get("_SOURCE_MONOTONIC_TIMESTAMP"):
            record.uptime = plausible(int(micros) / 1e6)
        record.tag = entry.get("SYSLOG_IDENTIFIER") or entry.get("_COMM")
        # The writer chooses the tag, but journald itself adds the user's id and the unit.
        is_user = int(entry.get("_UID", 0)) >= (1 if record.tag == "kernel" else _FIRST_USER_ID)
        record.is_users = is_user and entry.get("_SYSTEMD_UNIT") != f"{record.tag}.service"
    except (ValueError, KeyError, OverflowError, RecursionError):
        return None
    return record
