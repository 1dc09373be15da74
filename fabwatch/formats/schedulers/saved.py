"""Tells which scheduler's output a file holds."""

from collections.abc import Callable
from typing import NamedTuple

from fabwatch.formats.schedulers import kubernetes, slurm_json, slurm_text
from fabwatch.formats.schedulers.listing import Listing
from fabwatch.formats.text import json_in


class JobFormat(NamedTuple):
    name: str
    recognise: Callable[[str], bool]
    parse: Callable[[str], Listing]


_FORMATS = (
    JobFormat("slurm-json", slurm_json.recognise, lambda x: slurm_json.parse_jobs(json_in(x))),
    JobFormat("kubernetes-pods", kubernetes.recognise, lambda x: kubernetes.parse_jobs(json_in(x))),
    JobFormat("scontrol-jobs", slurm_text.recognise_scontrol, slurm_text.parse_scontrol),
    JobFormat("squeue", slurm_text.recognise, slurm_text.parse_jobs),
)


def job_format(head: str) -> JobFormat | None:
    return next((each for each in _FORMATS if each.recognise(head)), None)
