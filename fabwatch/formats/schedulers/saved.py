"""Tells which scheduler's output a file holds."""

from collections.abc import Callable
from typing import NamedTuple

from fabwatch.formats.excerpt import json_in
from fabwatch.formats.schedulers import kubernetes, pod_groups, scontrol, slurm_json, squeue
from fabwatch.formats.schedulers.listing import Listing


class JobFormat(NamedTuple):
    name: str
    recognise: Callable[[str], bool]
    parse: Callable[[str], Listing]


_FORMATS = (
    JobFormat("slurm-json", slurm_json.recognise, lambda x: slurm_json.parse_jobs(json_in(x))),
    JobFormat("kubernetes-pods", kubernetes.recognise, lambda x: pod_groups.parse_jobs(json_in(x))),
    JobFormat("scontrol-jobs", scontrol.recognise, scontrol.parse_jobs),
    JobFormat("squeue", squeue.recognise, squeue.parse_jobs),
)


def job_format(head: str) -> JobFormat | None:
    return next((each for each in _FORMATS if each.recognise(head)), None)
