"""Groups Kubernetes' pods into jobs, and tells which nodes are out of service."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TypeVar

from pydantic import Field

from fabwatch.formats.json_document import Record, check, parse_json
from fabwatch.formats.schedulers import resource_claims
from fabwatch.formats.schedulers.kubernetes_lists import BULKY, ApiRecord, Key, Kind, Page, select
from fabwatch.formats.schedulers.listing import Entry, Listing, Phase
from fabwatch.formats.schedulers.pods import Pod
from fabwatch.formats.schedulers.pods import kind as pod_kind
from fabwatch.formats.schedulers.resource_claims import Claims
from fabwatch.formats.text import json_opener
from fabwatch.model.job import Job, Outcome
from fabwatch.util.errors import ParseError
from fabwatch.util.units import list_some

_SAVE_ALL = "save `kubectl get pods,resourceclaims,resourceclaimtemplates -A -o json`"
# From the end of one command's JSON to the start of the next one's, with any prompts between.
_BETWEEN_OUTPUTS = re.compile(r"(?<=\})\n(?:[^\s{}\]\"].*\n|\[\w.*\n|\n)*+(?=\{)")

_Item = TypeVar("_Item")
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
# Labels that name a job's owner. Kubernetes itself does not record who made a pod.
USER_LABELS = ("yunikorn.apache.org/username", "skypilot-user", "user")
# Their pods do not wait for each other, so a slow link costs only the one behind it.
_INDEPENDENT = frozenset({"ReplicaSet", "ReplicationController", "DaemonSet", "Node"})


class _Condition(Record):
    type: str = ""
    status: str = ""
    message: str = ""


class _NodeStatus(Record):
    conditions: tuple[_Condition, ...] = ()


class _NodeSpec(Record):
    unschedulable: bool = False


class _ManagedFields(ApiRecord):
    manager: str = ""
    fields_v1: dict[str, dict[str, object]] = Field(default_factory=dict)


class _NodeMetadata(ApiRecord):
    name: str
    uid: str = ""
    resource_version: str = ""
    annotations: dict[str, str] = Field(default_factory=dict)
    managed_fields: tuple[_ManagedFields, ...] = ()


class Node(Record):
    metadata: _NodeMetadata
    spec: _NodeSpec = Field(default_factory=_NodeSpec)
    status: _NodeStatus = Field(default_factory=_NodeStatus)

    @property
    def cordoned_by(self) -> set[str]:
        """The field managers that own the cordon."""
        entries = self.metadata.managed_fields
        return {x.manager for x in entries if "f:unschedulable" in x.fields_v1.get("f:spec", ())}

    def message_of(self, condition: str) -> str | None:
        return next((x.message for x in self.status.conditions if x.type == condition), None)


def _name_if_unschedulable(item: object) -> str | None:
    node = check(Node, item)
    is_lost = any(x.type == "Ready" and x.status != "True" for x in node.status.conditions)
    return node.metadata.name if node.spec.unschedulable or is_lost else None


UNSCHEDULABLE = Kind("Node", _name_if_unschedulable)  # The nodes that are cordoned or not ready.


def recognise(head: str) -> bool:
    kinds = r'"kind"\s*:\s*"(Pod|ResourceClaim|ResourceClaimTemplate)(List)?"'
    empty = r'"items"\s*:\s*\[\s*\]\s*,\s*"kind"\s*:\s*"List"'
    is_listed = re.search(f"{kinds}|{empty}", head)
    return bool(json_opener(head) == "{" and is_listed and '"metadata"' in head)


def parse_jobs(text: str) -> Listing:
    """Parse saved pods. Their claims may be in the same list, or in another command's output."""
    joined = _BETWEEN_OUTPUTS.sub(lambda gap: "," + "\n" * gap[0].count("\n"), text)
    documents = parse_json(f"[{joined}]", BULKY)

    def pages(kind: Kind[_Item]) -> list[Page[_Item]]:
        return list(filter(None, (select(each, kind) for each in documents)))

    pods = pages(pod_kind())
    claims = Claims(*(_items(pages(kind)) for kind in resource_claims.kinds()))
    if any(claims) and not any(page.items for page in pods):
        raise ParseError(f"expected pods beside the resource claims: {_SAVE_ALL}")
    if not pods:
        raise ParseError("expected a PodList with its items")
    listing = group_pods(_items(pods).values(), claims)
    partial = ["the file is one page of a longer list"] if pods[-1].next else []
    listing = listing._replace(warnings=[*listing.warnings, *partial])
    reason = "the file has no allocation for them" if any(claims) else _SAVE_ALL
    return with_uncounted_warning(listing, {Phase.RUNNING, Phase.ENDED}, reason)


def _items(pages: Iterable[Page[_Item]]) -> dict[Key, _Item]:
    return {key: item for page in pages for key, item in page.items.items() if item is not None}


def group_pods(
    pods: Iterable[Pod],
    claims: Claims,
    label: str | None = None,
    user_labels: Sequence[str] = USER_LABELS,
) -> Listing:
    groups: defaultdict[Key, list[Pod]] = defaultdict(list)
    claimed: dict[Key, dict[str, float]] = {}
    unknown: set[Key] = set()
    for pod in pods:
        key = pod.namespace, pod.name
        claimed[key], is_all = claims.gpus(key, pod.claims)
        if not (pod.gpus or claimed[key]):
            # A DaemonSet's claims are a driver's own, such as those of a compute domain.
            if is_all or (pod.owner and pod.owner[0] == "DaemonSet"):
                continue
            # Left out, its hosts would look idle and safe to unplug.
            unknown.add(key)
            pod = pod._replace(gpus=1)
        groups[pod.namespace, _job_name(pod, label)].append(pod)

    def devices(members: Iterable[Pod]) -> dict[str, float]:
        return {x: size for pod in members for x, size in claimed[pod.namespace, pod.name].items()}

    running = ([x for x in members if x.phase is Phase.RUNNING] for members in groups.values())
    sharers = Counter(name for members in running for name in devices(members))

    def count(members: Sequence[Pod]) -> float:
        shares = (size / max(sharers[name], 1) for name, size in devices(members).items())
        return sum(pod.gpus for pod in members) + sum(shares)

    entries = [_entry(*key, members, count, user_labels) for key, members in sorted(groups.items())]
    warnings = [
        f"no pod of {job.name} has a nodeName, so its hosts are unknown"
        for job, phase, _ in entries
        if phase is Phase.RUNNING and not job.nodes
    ]
    uncounted = frozenset(
        "/".join(key)
        for key, members in groups.items()
        if any((pod.namespace, pod.name) in unknown for pod in _current(members)[1])
    )
    return Listing(entries, warnings, uncounted)


def with_uncounted_warning(listing: Listing, phases: Collection[Phase], reason: str) -> Listing:
    names = [x.job.name for x in listing.entries if x.phase in phases]
    if not (names := [name for name in names if name in listing.uncounted]):
        return listing
    warning = (
        f"cannot count the GPUs in the resource claims of {list_some(names, 3)},"
        f" so each pod counts as one GPU: {reason}"
    )
    return listing._replace(warnings=[warning, *listing.warnings])


def _job_name(pod: Pod, label: str | None) -> str:
    for keys in ((label,), *_JOB_LABELS) if label else _JOB_LABELS:
        if all(pod.labels.get(key) for key in keys):
            return "-".join(pod.labels[key] for key in keys)
    return pod.owner[1] if pod.owner and pod.owner[0] not in _INDEPENDENT else pod.name


def _entry(
    namespace: str,
    title: str,
    pods: Sequence[Pod],
    count: Callable[[Sequence[Pod]], float],
    user_labels: Sequence[str],
) -> Entry:
    phase, current = _current(pods)
    outcomes = {pod.outcome for pod in current}
    labels = dict(set.intersection(*(set(pod.labels.items()) for pod in current)))
    job = Job(
        f"{namespace}/{title}",
        tuple(sorted({pod.host for pod in current if pod.host})),
        max(1, round(count(current))),
        min((pod.start for pod in current if pod.start), default=None),
        max(pod.end or 0.0 for pod in current) if phase is Phase.ENDED else None,
        outcome=next((x for x in (Outcome.STOPPED, Outcome.FAILED) if x in outcomes), None)
        or (Outcome.COMPLETED if phase is Phase.ENDED else None),
        title=title,
        partition=namespace,
        labels=tuple(sorted(labels.items())),
        user=next(filter(None, map(labels.get, user_labels)), None),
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
