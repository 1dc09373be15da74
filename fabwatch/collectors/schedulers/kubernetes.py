"""Reads jobs from the Kubernetes API: the pods that hold GPUs."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Annotated, Literal, TypeVar

from pydantic import Field

from fabwatch.collectors.base import CollectorContext
from fabwatch.collectors.schedulers.base import ClusterScheduler, Scheduler, SchedulerSettings
from fabwatch.collectors.schedulers.kubernetes_api import ApiSettings, KubernetesApi
from fabwatch.collectors.schedulers.kubernetes_mirror import Mirror, merged, refresh_all
from fabwatch.formats.schedulers import kubernetes, pods, resource_claims
from fabwatch.formats.schedulers.kubernetes_lists import Key, Kind
from fabwatch.formats.schedulers.listing import Listing, Phase
from fabwatch.formats.schedulers.pods import Pod
from fabwatch.formats.schedulers.resource_claims import Claim, Claims
from fabwatch.model.settings import Count, Duration

_CORE = ("api/v1",)
_DRA = tuple(f"apis/resource.k8s.io/{version}" for version in ("v1", "v1beta2", "v1beta1"))

_Item = TypeVar("_Item")


class KubernetesSettings(ApiSettings, SchedulerSettings):
    type: Literal["kubernetes"] = "kubernetes"  # Pods that hold GPUs.
    every: Duration = 30.0  # The least time between two readings.
    # The namespaces to read. The default is all.
    namespaces: tuple[Annotated[str, Field(pattern=r"^[a-z0-9-]+$")], ...] = ()
    job_label: str | None = None  # A label whose value names a pod's job.
    # Labels whose value names a job's owner. The first that its pods share counts.
    user_labels: tuple[str, ...] = kubernetes.USER_LABELS
    gpu_resources: tuple[str, ...] = pods.GPU_RESOURCES  # The limits that count as GPUs.
    # The drivers whose devices count as GPUs in a resource claim.
    gpu_drivers: tuple[str, ...] = resource_claims.GPU_DRIVERS
    page_size: Count = 500  # The number of items to ask for in one request.

    def build(self, name: str, context: CollectorContext) -> Scheduler:
        return Kubernetes(self, context.clock)


class Kubernetes(ClusterScheduler):
    def __init__(self, settings: KubernetesSettings, clock: Callable[[], float]) -> None:
        super().__init__(settings, clock)
        self._settings = settings
        self._api = api = KubernetesApi(settings, settings.timeout)
        scopes = [f"namespaces/{each}/" for each in dict.fromkeys(settings.namespaces)] or [""]

        def mirrors(groups: Sequence[str], kind: Kind[_Item]) -> list[Mirror[_Item]]:
            paths = (f"{scope}{kind.name.lower()}s" for scope in scopes)
            return [Mirror(api, groups, path, kind, settings.page_size) for path in paths]

        claims, templates = resource_claims.kinds(settings.gpu_drivers)
        self._pods = mirrors(_CORE, pods.kind(settings.gpu_resources, settings.gpu_drivers))
        self._claims, self._templates = mirrors(_DRA, claims), mirrors(_DRA, templates)
        self._nodes = Mirror(api, _CORE, "nodes", kubernetes.UNSCHEDULABLE, settings.page_size)
        self._known_claims: dict[Key, Claim] = {}

    async def list_jobs(self) -> Listing:
        if failure := await refresh_all(self._pods):
            raise failure
        listed = list(merged(self._pods).values())
        reason = await self._refresh_claims() if any(pod.claims for pod in listed) else None
        claims = Claims(self._claims_of(listed), merged(self._templates))
        labels = self._settings.job_label, self._settings.user_labels
        self.method = self._describe_method()
        listing = await self._parser.call(lambda: kubernetes.group_pods(listed, claims, *labels))
        reason = reason or "the claims hold no devices, and do not say how many they need"
        return kubernetes.with_uncounted_warning(listing, {Phase.RUNNING}, reason)

    async def list_unschedulable(self) -> frozenset[str]:
        await self._nodes.refresh()
        return frozenset(self._nodes.items.values())

    async def close(self) -> None:
        await self._api.close()

    async def _refresh_claims(self) -> str | None:
        """Return why the claims could not be read, if so. The last ones read are then kept."""
        try:
            async with asyncio.timeout(self._timeout / 2):
                failure = await refresh_all([*self._claims, *self._templates])
        except TimeoutError:
            return "listing resourceclaims: no answer"
        return str(failure) if failure else None

    def _claims_of(self, listed: Sequence[Pod]) -> dict[Key, Claim]:
        """Find the pods' claims. One that has since been released is remembered as it was."""
        now, before = merged(self._claims), self._known_claims
        keys = ((pod.namespace, x.claim or "") for pod in listed for x in pod.claims.values())
        self._known_claims = {}
        for key in keys:
            claim = now.get(key)
            if claim := claim if claim and claim.requested == 0 else before.get(key, claim):
                self._known_claims[key] = claim
        return self._known_claims

    def _describe_method(self) -> str:
        method = f"pods in {', '.join(self._settings.namespaces) or 'every namespace'}"
        if self._api.context:
            method += f" of context {self._api.context}"
        if not all(each.may_watch for each in self._pods):
            method += "; allow `watch` too, so that only changes are fetched"
        return method
