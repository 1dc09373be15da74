"""The states, GPU counts and times that every Slurm format writes in the same way."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from datetime import datetime

from fabwatch.formats import hostlist
from fabwatch.formats.schedulers.listing import Entry, Phase
from fabwatch.model.job import Job, Outcome
from fabwatch.util.errors import ParseError

State = tuple[Phase, Outcome | None]

# Each word, then squeue's code for it. A job can have a state and flags: the first row wins.
_STATES: dict[State, str] = {
    (Phase.WAITING, None): "PENDING PD CONFIGURING CF REQUEUED RQ REQUEUE_HOLD RH REQUEUE_FED RF"
    " SPECIAL_EXIT SE RESV_DEL_HOLD RD",
    (Phase.ENDED, Outcome.COMPLETED): "COMPLETED CD",
    (Phase.ENDED, Outcome.FAILED): "FAILED F NODE_FAIL NF BOOT_FAIL BF OUT_OF_MEMORY OOM",
    (Phase.ENDED, Outcome.STOPPED): "CANCELLED CA TIMEOUT TO PREEMPTED PR DEADLINE DL REVOKED RV",
    (Phase.ENDING, None): "COMPLETING CG STAGE_OUT SO",
    (Phase.PAUSED, None): "SUSPENDED S STOPPED ST",
    (Phase.RUNNING, None): "RUNNING R RESIZING RS SIGNALING SI",
}
_CUT_AT = (8, 9)  # `squeue --long` prints COMPLETI, and sacct OUT_OF_ME+.
_WORDS = {
    state: {form for word in words.split() for form in (word, *(word[:x] for x in _CUT_AT))}
    for state, words in _STATES.items()
}
_UNSET = frozenset({"", "(null)", "N/A", "n/a", "None", "NONE", "None assigned", "Unknown"})

# gpu:h100:4(IDX:0-2,5), gres:gpu:8, gres/gpu:h100=8 and the like, but not gres/gpumem=80G.
_GPUS = re.compile(
    r"(?:^|,)(?:gres[:/])?gpu"
    r"(?::(?![0-9]+(?:[,(]|$))(?P<type>\(null\)|[^:=,(]+))?"
    r"(?:[:=](?P<count>[0-9]{1,9}))?"
    r"(?:\((?:IDX:(?P<indices>[0-9,-]+)|CNT:(?P<counted>[0-9]{1,9})|[^)]*)\))?(?=,|$)"
)


def parse_state(words: Iterable[str]) -> State:
    given = [word.upper() for word in words]
    for state, known in _WORDS.items():
        if not known.isdisjoint(given):
            return state
    raise ParseError(f"expected a job state such as RUNNING, got {' '.join(given)[:80]!r}")


def phase_of(word: str) -> Phase | None:
    return next((phase for (phase, _), known in _WORDS.items() if word in known), None)


def entry(job: Job, words: Iterable[str]) -> Entry:
    """Build a job's entry. Until a job has ended, Slurm reports its time limit as its end."""
    phase, outcome = parse_state(words)
    if phase is Phase.ENDED and job.end is not None:
        return Entry(replace(job, outcome=outcome), phase)
    return Entry(replace(job, end=None), Phase.ENDING if phase is Phase.ENDED else phase)


def optional(text: str | None) -> str | None:
    return None if text is None or text in _UNSET else text


def user_name(text: str | None) -> str | None:
    """Return a job's owner, if known. Slurm says "nobody" for a user id that it cannot look up."""
    return None if text == "nobody" else optional(text)


def parse_hosts(text: str) -> tuple[str, ...]:
    return hostlist.expand(optional(text) or "")


def parse_time(text: str) -> float | None:
    """Parse a Slurm time: local time with no zone, or Unix seconds if SLURM_TIME_FORMAT is %s."""
    if not optional(text):
        return None
    if re.fullmatch(r"[0-9]{1,11}", text):
        return float(text)
    with suppress(ValueError, OverflowError, OSError):
        return datetime.fromisoformat(text).timestamp()
    raise ParseError(f"{text[:80]!r} is not a time; save it with SLURM_TIME_FORMAT=standard")


def gpus_in(text: str) -> int:
    """Count the GPUs in a GRES or TRES list. Device indices override a stated count."""
    total = of_types = 0
    for found in _GPUS.finditer(text):
        if found["indices"]:
            count = hostlist.count(f"[{found['indices']}]")
        else:
            count = int(found["counted"] or found["count"] or 1)
        if found["type"] or found["indices"]:
            of_types += count
        else:
            total += count
    return max(total, of_types)  # gres/gpu=8 and gres/gpu:h100=8 are the same eight.


def count_gpus(detailed: int, allocated: str, per_job: str, per_node: str, hosts: int) -> int:
    """Count a job's GPUs from the first field that has any.

    The detail disappears when a job ends, and TRES list GPUs only if the site accounts for them.
    """
    return detailed or gpus_in(allocated) or gpus_in(per_job) or gpus_in(per_node) * hosts
