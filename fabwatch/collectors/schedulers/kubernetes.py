"""Reads jobs from the Kubernetes API: the pods that hold GPUs."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Literal, TypeVar

from pydantic import Field
from yarl import URL

from fabwatch.collectors.base import CollectorContext
from fabwatch.collectors.http import HttpClient, HttpUrl, StatusError
from fabwatch.collectors.schedulers.base import ClusterScheduler, Scheduler, SchedulerSettings
from fabwatch.formats.schedulers import kubernetes
from fabwatch.formats.schedulers.kubernetes import ListPage, group_pods
from fabwatch.formats.schedulers.listing import Listing
from fabwatch.model.secret_settings import SecretFile
from fabwatch.model.settings import ConfigPath, Count, Duration
from fabwatch.util.errors import SourceError
from fabwatch.util.secret import Secret

_SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_GONE = 410  # The list that a page belongs to has been compacted away.
_ATTEMPTS = 3

_Item = TypeVar("_Item")


class KubernetesSettings(SchedulerSettings):
    type: Literal["kubernetes"] = "kubernetes"  # Pods that hold GPUs.
    every: Duration = 30.0  # The least time between two readings.
    # The API's address. By default the pod's own cluster and service account are used.
    url: HttpUrl | None = None
    token_file: SecretFile | None = None  # A file that holds a bearer token.
    ca_file: ConfigPath | None = None  # The PEM certificates to trust.
    # The namespaces to read. The default is all.
    namespaces: tuple[Annotated[str, Field(pattern=r"^[a-z0-9-]+$")], ...] = ()
    job_label: str | None = None  # A label whose value names a pod's job.
    gpu_resources: tuple[str, ...] = kubernetes.GPU_RESOURCES  # The limits that count as GPUs.
    page_size: Count = 500  # The number of items to ask for in one request.

    def build(self, name: str, context: CollectorContext) -> Scheduler:
        return Kubernetes(self, context.clock)


class Kubernetes(ClusterScheduler):
    def __init__(self, settings: KubernetesSettings, clock: Callable[[], float]) -> None:
        super().__init__(settings, clock)
        self._settings = settings
        self._token_file, ca_file = settings.token_file, settings.ca_file
        if not settings.url:  # The pod's own token goes to no server but its cluster's.
            self._token_file = self._token_file or _SERVICE_ACCOUNT / "token"
            ca_file = ca_file or _SERVICE_ACCOUNT / "ca.crt"
        self._client = HttpClient("the Kubernetes API", settings.timeout, ca_file=ca_file)
        self.method = f"pods in {', '.join(settings.namespaces) or 'every namespace'}"

    async def list_jobs(self) -> Listing:
        settings = self._settings
        parse = partial(kubernetes.parse_pods, resources=settings.gpu_resources)
        paths = [f"namespaces/{each}/pods" for each in dict.fromkeys(settings.namespaces)]
        pages = [page for path in paths or ["pods"] for page in await self._list(path, parse)]
        pods = (pod for page in pages for pod in page.items)
        uncounted = sum(page.uncounted for page in pages)
        return await self._parser.call(lambda: group_pods(pods, uncounted, settings.job_label))

    async def list_unschedulable(self) -> frozenset[str]:
        pages = await self._list("nodes", kubernetes.parse_unschedulable)
        return frozenset(name for page in pages for name in page.items)

    async def close(self) -> None:
        await self._client.close()

    async def _list(
        self, path: str, parse: Callable[[bytes], ListPage[_Item]]
    ) -> list[ListPage[_Item]]:
        for _ in range(_ATTEMPTS):
            try:
                return await self._pages(path, parse)
            except StatusError as error:
                if error.status != _GONE:
                    raise SourceError(f"listing {path}: {error}") from None
        raise SourceError(f"the list of {path} keeps expiring while it is read; raise page_size")

    async def _pages(
        self, path: str, parse: Callable[[bytes], ListPage[_Item]]
    ) -> list[ListPage[_Item]]:
        url = f"{(self._settings.url or _own_cluster()).rstrip('/')}/api/v1/{path}"
        token = Secret("token", self._token_file).read()
        query = {"limit": str(self._settings.page_size)}
        pages = []
        while True:
            body = await self._client.get(url, params=query, token=token)
            page = await self._parser.call(partial(parse, body))
            pages.append(page)
            if not page.next:
                return pages
            if page.next == query.get("continue"):
                raise SourceError(f"the list of {path} repeats a page; does a proxy drop queries?")
            query["continue"] = page.next


def _own_cluster() -> str:
    host = os.environ.get("KUBERNETES_SERVICE_HOST")
    if not host:
        raise SourceError("not running in a pod: give the API's url, token_file and ca_file")
    port = int(os.environ.get("KUBERNETES_SERVICE_PORT", "443"))
    return str(URL.build(scheme="https", host=host, port=port))
