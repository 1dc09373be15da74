"""Groups Kubernetes pods into jobs."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from fabwatch.formats.schedulers.kubernetes import Pod, parse_pods
from fabwatch.formats.schedulers.listing import Entry, Listing, Phase
from fabwatch.model.job import Job, Outcome
from fabwatch.util.units import plural

# Labels that name a job, in order of preference. A job can span several owners, or have none.
_JOB_LABELS = (
    ("leaderworkerset.sigs.k8s.io/name", "leaderworkerset.sigs.k8s.io/group-index"),
    ("jobset.sigs.k8s.io/jobset-name",),
    ("training.kubeflow.org/job-name",),
    ("volcano.sh/job-name",),
    ("ray.io/cluster",),
    ("kueue.x-k8s.io/pod-group-name",),
    ("scheduling.x-k8s.io/pod-group",),
    ("batch.kubernetes.io/job-name",),
    ("job-name",),
)
# Their pods do not wait for each other, so a slow link costs only the one behind it.
_INDEPENDENT = frozenset({"ReplicaSet", "ReplicationController", "DaemonSet", "Node"})


def parse_jobs(text: str) -> Listing:
    page = parse_pods(text)
    entries, warnings = group_pods(page.items, page.uncounted)
    partial = ["the file is one page of a longer list"] if page.next else []
    return Listing(entries, [*warnings, *partial])


def group_pods(pods: Iterable[Pod], uncounted: int, label: str | None = None) -> Listing:
    groups: defaultdict[tuple[str, str], list[Pod]] = defaultdict(list)
    for pod in pods:
        groups[pod.namespace, _job_name(pod, label)].append(pod)
    entries = [_entry(*key, members) for key, members in sorted(groups.items())]
    warnings = [
        f"no pod of {job.name} has a nodeName, so its hosts are unknown"
        for job, phase, _ in entries
        if phase is Phase.RUNNING and not job.nodes
    ]
    if uncounted:
        warnings.append(
            f"left out {plural(uncounted, 'pod')} with resource claims but no GPU limit"
        )
    return Listing(entries, warnings)


def _job_name(pod: Pod, label: str | None) -> str:
    for keys in ((label,), *_JOB_LABELS) if label else _JOB_LABELS:
        if all(pod.labels.get(key) for key in keys):
            return "-".join(pod.labels[key] for key in keys)
    return pod.owner[1] if pod.owner and pod.owner[0] not in _INDEPENDENT else pod.name


def _entry(namespace: str, title: str, pods: Sequence[Pod]) -> Entry:
    phase, current = _current(pods)
    outcomes = {pod.outcome for pod in current}
    job = Job(
        f"{namespace}/{title}",
        tuple(sorted({pod.host for pod in current if pod.host})),
        max(1, round(sum(pod.gpus for pod in current))),
        min((pod.start for pod in current if pod.start), default=None),
        max(pod.end or 0.0 for pod in current) if phase is Phase.ENDED else None,
        outcome=next((x for x in (Outcome.STOPPED, Outcome.FAILED) if x in outcomes), None)
        or (Outcome.COMPLETED if phase is Phase.ENDED else None),
        title=title,
        partition=namespace,
        labels=tuple(sorted(set.intersection(*(set(pod.labels.items()) for pod in current)))),
    )
    # A Job may run its pods one after another, so those that succeeded belong to the same run.
    members = [*current, *(pod for pod in pods if pod.outcome is Outcome.COMPLETED)]
    return Entry(job, phase, frozenset(pod.identity for pod in members))


def _current(pods: Sequence[Pod]) -> tuple[Phase, list[Pod]]:
    """Return the job's phase, and the pods of its latest attempt."""
    if running := [pod for pod in pods if pod.phase is Phase.RUNNING]:
        return Phase.RUNNING, running
    if waiting := [pod for pod in pods if pod.phase is Phase.WAITING]:
        between = {x.outcome for x in pods if x.phase is not Phase.WAITING} == {Outcome.COMPLETED}
        return Phase.PAUSED if between else Phase.WAITING, waiting
    last = max(pod.start or 0.0 for pod in pods)
    ended = [pod for pod in pods if pod.phase is Phase.ENDED]
    # A pod that was over before the last began has been replaced.
    if latest := [x for x in ended if (x.start or 0.0) == last or (x.end or 0.0) > last]:
        return Phase.ENDED, latest
    return Phase.ENDING, [pod for pod in pods if pod.phase is Phase.ENDING]
