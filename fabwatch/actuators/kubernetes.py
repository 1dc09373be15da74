"""Cordons Kubernetes nodes, and marks them with a condition.

The cordon is written by server-side apply, so the server knows whose it is. Applying nothing then
removes fabwatch's fields, and leaves a cordon that someone else owns too.
"""

from collections.abc import Awaitable, Callable, Collection
from http import HTTPStatus
from typing import Literal

from fabwatch.actuators.base import (
    Actuator,
    ActuatorContext,
    ActuatorSettings,
    DeviceState,
    Service,
)
from fabwatch.actuators.scheduler import SchedulerActuator, inherit
from fabwatch.collectors.http import StatusError
from fabwatch.collectors.schedulers.kubernetes import KubernetesSettings
from fabwatch.collectors.schedulers.kubernetes_api import KubernetesApi, KubernetesConnection
from fabwatch.collectors.schedulers.kubernetes_mirror import Mirror
from fabwatch.formats.json_document import check, parse_json
from fabwatch.formats.schedulers.kubernetes import Node
from fabwatch.formats.schedulers.kubernetes_lists import Kind
from fabwatch.model.actions import Action
from fabwatch.model.snapshot import Snapshot
from fabwatch.util.errors import SetupError
from fabwatch.util.units import iso_time

ANNOTATION, CONDITION = "fabwatch.drain", "FabwatchDrain"
_MANAGER = "fabwatch"
_RETRIES = 4
_REVIEWS = "apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
_RIGHTS = (("get", ""), ("list", ""), ("patch", ""), ("patch", "status"))
_DISPLACES = {
    "url": ("kubeconfig", "context", "token_file"),  # A token is for its own server only.
    "kubeconfig": ("url", "token_file", "ca_file"),
}


class KubernetesActuatorSettings(KubernetesConnection, ActuatorSettings):
    type: Literal["kubernetes"] = "kubernetes"  # Cordons nodes. Keys default to the scheduler's.

    def build(self, context: ActuatorContext) -> Actuator:
        return KubernetesActuator(inherit(self, context, KubernetesSettings, _DISPLACES))


class KubernetesActuator(SchedulerActuator[Node]):
    scheduler = "Kubernetes"

    def __init__(self, settings: KubernetesSettings) -> None:
        self._api, self._page_size = KubernetesApi(settings, settings.timeout), settings.page_size

    async def apply(self, action: Action, snapshot: Snapshot) -> None:
        async def cordon() -> None:
            await self._set_cordon(await self._expect(action, Service.IN), _annotation(action))

        await _retry_conflicts(cordon)
        since = iso_time(int(action.at))
        condition = {"status": "True", "reason": "Cordoned", "lastTransitionTime": since}
        await self._set_condition(action.target, condition | {"message": action.label})

    async def undo(self, action: Action, snapshot: Snapshot) -> None:
        await self.release(action, snapshot)

    async def release(self, action: Action, snapshot: Snapshot) -> None:
        # The cordon goes last, so that an undo that is cut short still reads as OUT.
        async def remove() -> None:
            node = await self._find(action.target)
            if node and node.message_of(CONDITION) == action.label:
                await self._set_condition(action.target, {"$patch": "delete"})
                node = await self._find(action.target)
            if node and node.metadata.annotations.get(ANNOTATION) == _annotation(action):
                await self._set_cordon(node, None)

        await _retry_conflicts(remove)

    async def check(self) -> str:
        for verb, part in _RIGHTS:
            right = {"verb": verb, "resource": "nodes", "subresource": part}
            review = {"spec": {"resourceAttributes": right}}
            if b'"allowed":true' not in await self._api.send("POST", _REVIEWS, {}, "json", review):
                raise SetupError(f"its account may not {verb} nodes/{part}".removesuffix("/"))
        return "its account may cordon nodes, and set their conditions"

    async def close(self) -> None:
        await self._api.close()

    def _state(self, action: Action, node: Node) -> DeviceState:
        if not node.spec.unschedulable:
            return DeviceState(Service.IN, f"{action.target} is not cordoned")
        owners, label = node.cordoned_by, node.metadata.annotations.get(ANNOTATION)
        if owners == {_MANAGER} and label == _annotation(action):
            return DeviceState(Service.OUT, f"{action.target} is cordoned: {label}")
        others = ", ".join(sorted(owners - {_MANAGER})) or label or "someone else"
        return DeviceState(Service.OUT_BY_OTHERS, f"{action.target} is cordoned by {others}")

    async def _get(self, name: str) -> Node | None:
        try:
            return check(Node, parse_json(await self._api.get(f"api/v1/nodes/{name}", {})))
        except StatusError as error:
            # A wrong address gives 404 too, but does not name what is missing.
            if error.status == HTTPStatus.NOT_FOUND and b'"kind":"nodes"' in error.body:
                return None
            raise

    async def _names(self) -> Collection[str]:
        nodes = Mirror(self._api, ["api/v1"], "nodes", Kind("Node", bool), self._page_size)
        await nodes.refresh()
        return [name for _, name in nodes.items]

    async def _set_cordon(self, node: Node, label: str | None) -> None:
        """Cordon the node or, with no label, give the cordon up. It fails if the node changed."""
        seen = node.metadata
        metadata = {"name": seen.name, "uid": seen.uid, "resourceVersion": seen.resource_version}
        document = {"apiVersion": "v1", "kind": "Node", "metadata": metadata}
        if label is not None:
            document["metadata"] = {**metadata, "annotations": {ANNOTATION: label}}
            document["spec"] = {"unschedulable": True}
        query = {"fieldManager": _MANAGER, "force": "true"}
        await self._api.send(
            "PATCH", f"api/v1/nodes/{seen.name}", query, "apply-patch+yaml", document
        )

    async def _set_condition(self, name: str, fields: dict[str, str]) -> None:
        # A plain merge would erase the other conditions.
        patch = {"status": {"conditions": [{"type": CONDITION, **fields}]}}
        path, query = f"api/v1/nodes/{name}/status", {"fieldManager": _MANAGER}
        await self._api.send("PATCH", path, query, "strategic-merge-patch+json", patch)


def _annotation(action: Action) -> str:
    # The server reads an applied document as YAML, which lacks JSON's surrogate pairs.
    return "".join(x if x < "\ud800" else "?" for x in action.label)


async def _retry_conflicts(write: Callable[[], Awaitable[None]]) -> None:
    """Read and write again if the node changed in between, as it does when its kubelet reports."""
    for _ in range(_RETRIES):
        try:
            return await write()
        except StatusError as error:
            if error.status != HTTPStatus.CONFLICT:
                raise
    return await write()
