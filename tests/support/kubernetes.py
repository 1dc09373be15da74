"""Pods as Kubernetes lists them, and a server that pages as its API does."""

from contextlib import asynccontextmanager

from aiohttp import web
from aiohttp.test_utils import TestServer

from fabwatch.util.units import iso_time


def pod(
    name,
    host="gpu1",
    phase="Running",
    *,
    owner=("Job", "train"),
    namespace="ml",
    labels=None,
    limits=None,
    start=100,
    end=None,
    restarted=None,
    deleted=False,
    disruption=None,
):
    metadata = {"name": name, "namespace": namespace, "uid": f"{name}-{start}", "labels": labels}
    if owner:
        metadata["ownerReferences"] = [{"kind": owner[0], "name": owner[1], "controller": True}]
    if deleted:
        metadata["deletionTimestamp"] = iso_time(start + 1)
    container = {"name": "main", "resources": {"limits": limits or {"nvidia.com/gpu": "8"}}}
    span = {"startedAt": iso_time(restarted or start + 5), "finishedAt": end and iso_time(end)}
    state = {"terminated" if end else "running": span}
    status = {"phase": phase}
    if phase != "Pending":
        status["startTime"] = iso_time(start)
        status["containerStatuses"] = [
            {"name": "main", "restartCount": int(bool(restarted)), "state": state}
        ]
    if disruption:
        status["conditions"] = [
            {"type": "DisruptionTarget", "status": "True", "reason": disruption}
        ]
    spec = {"nodeName": host, "containers": [container, {"name": "sidecar", "resources": {}}]}
    return {"metadata": metadata, "spec": spec, "status": status}


def node(name, cordoned=False, ready="True"):
    return {
        "metadata": {"name": name},
        "spec": {"unschedulable": True} if cordoned else {},
        "status": {"conditions": [{"type": "Ready", "status": ready}]},
    }


class Api:
    """`nodes` is None for an account that may not list them. The next `expiries` tokens expire."""

    def __init__(self):
        self.pods, self.nodes, self.token = [], [], None
        self.expiries, self.requests = 0, 0

    async def answer(self, request):
        self.requests += 1
        kind, namespace = request.match_info["kind"], request.match_info.get("namespace")
        items = self.pods if kind == "pods" else self.nodes
        if self.token and request.headers.get("Authorization") != f"Bearer {self.token}":
            return _status(401)
        if items is None:
            return _status(403)
        if "continue" in request.query and self.expiries:
            self.expiries -= 1
            return _status(410)
        items = [x for x in items if not namespace or x["metadata"]["namespace"] == namespace]
        first = int(request.query.get("continue", "+/=0").removeprefix("+/="))
        last = first + int(request.query["limit"])
        metadata = {"continue": f"+/={last}"} if last < len(items) else {}
        name = f"{kind[:-1].title()}List"
        return web.json_response({"kind": name, "metadata": metadata, "items": items[first:last]})


def _status(code):
    return web.json_response({"kind": "Status", "status": "Failure", "code": code}, status=code)


@asynccontextmanager
async def serve_api():
    api, app = Api(), web.Application()
    app.router.add_get("/api/v1/{kind}", api.answer)
    app.router.add_get("/api/v1/namespaces/{namespace}/{kind}", api.answer)
    async with TestServer(app) as server:
        api.url = str(server.make_url("/"))
        yield api
