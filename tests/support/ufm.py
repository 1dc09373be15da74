"""Written UFM Telemetry rows and a stand-in for UFM's REST API, after NVIDIA's manuals."""

import asyncio
import time

from aiohttp import web
from aiohttp.test_utils import TestServer

HEADER = (
    "timestamp,source_id,tag,Node_GUID,Port_Number,node_description,port_label,phy_state,"
    "Link_speed_active,Link_width_active,Total_Raw_BER,Effective_BER,Raw_Errors_Lane_0,"
    "Raw_Errors_Lane_1,Raw_Errors_Lane_2,Raw_Errors_Lane_3,Link_Down_IB,PortXmitDataExtended,"
    "Module_Temperature,Cable_SN,local_reason_opcode,link_partner_node_guid,link_partner_port_num"
)
NOW = 1_800_000_000
LEAF = {"Node_GUID": "0xfc6a1c0300000010", "node_description": "MF0;leaf01:MQM9700/U1"}
HOST = {"Node_GUID": "0x0000000000000020", "node_description": "gpu01 mlx5_0"}
HEALTHY = {
    "phy_state": 5,
    "Link_speed_active": "NDR",
    "Link_width_active": "4x",
    "Total_Raw_BER": "4e-09",
    "Effective_BER": "1.5e-254",
    **{f"Raw_Errors_Lane_{lane}": 100 for lane in range(4)},
}


def row(node, number, far=None, far_number=0, at=NOW, **cells):
    partner = {
        "link_partner_node_guid": far["Node_GUID"] if far else "0x0000000000000000",
        "link_partner_port_num": far_number,
    }
    cells = {"timestamp": at * 10**6, "Port_Number": number} | node | HEALTHY | partner | cells
    return ",".join(str(cells.get(name, "")) for name in HEADER.split(","))


def cable(at=NOW, **cells):
    return [row(LEAF, 33, HOST, 1, at, port_label="1/17/1", **cells), row(HOST, 1, LEAF, 33, at)]


def table(*rows):
    return "\n".join([HEADER, *rows, ""]).encode()


def port_name(node, number):
    return f"{node['Node_GUID'].removeprefix('0x')}_{number}"


class Ufm:
    """UFM's unhealthy ports, and its telemetry at /csv. A cable is (node, number, node, number)."""

    def __init__(self, *cables):
        self.ends = [*cables, *((*x[2:], *x[:2]) for x in cables)]
        self.peers = {port_name(*x[:2]): port_name(*x[2:]) for x in self.ends}
        self.logins = {"ufmRestV3": "Basic hush", "ufmRest": "Basic ZmFid2F0Y2g6aHVzaA=="}
        self.marks, self.cells = {}, {}  # By port: its conditions; its telemetry, if not healthy.
        self.requests, self.puts, self.late = [], [], []
        self.on_put = "obey"  # Or "ignore", "refuse", or keep it in `late`, and "accept" or "hang".
        self.answers = {}  # By method, the arguments of a response that replaces every other.

    async def __aenter__(self):
        app = web.Application(middlewares=[self._front])
        app.router.add_get("/csv", self._telemetry)
        app.router.add_get("/{api}/resources/ports/{name}", self._port)
        app.router.add_get("/{api}/app/unhealthy_ports", self._list)
        app.router.add_put("/{api}/app/unhealthy_ports", self._put)
        self._server = TestServer(app)
        await self._server.start_server()
        self.url = str(self._server.make_url(""))
        return self

    async def __aexit__(self, *failure):
        await self._server.close()

    def obey(self, document):
        for name in document["ports"]:
            if document["ports_policy"] == "HEALTHY":
                self.marks.pop(name, None)
            else:
                self.marks[name] = ["MANUAL"]

    @web.middleware
    async def _front(self, request, handler):
        self.requests.append((request.method, request.path))
        if request.method in self.answers:
            return web.Response(**self.answers[request.method])
        api = request.match_info.get("api")
        if api and request.headers.get("Authorization") != self.logins.get(api):
            raise web.HTTPUnauthorized
        return await handler(request)

    async def _telemetry(self, request):
        cells = [self.cells.get(port_name(*x[:2]), {}) for x in self.ends]
        at = time.time()
        rows = (
            row(*x, timestamp=int(at * 1e6), **y) for x, y in zip(self.ends, cells, strict=True)
        )
        return web.Response(body=table(*rows))

    async def _port(self, request):
        if (name := request.match_info["name"]) not in self.peers:
            raise web.HTTPNotFound
        return web.json_response([{"name": name, "peer": self.peers[name]}])

    async def _list(self, request):
        def end(side, name):
            guid, number = name.split("_")
            return {f"{side}GUID": guid, f"{side}PortNumber": int(number)}

        marks = self.marks.items()
        return web.json_response(
            [end("Unhealthy", x) | end("Peer", self.peers[x]) | {"Condition": y} for x, y in marks]
        )

    async def _put(self, request):
        self.puts.append(document := await request.json())
        if self.on_put == "refuse":
            raise web.HTTPForbidden
        if self.on_put == "obey":
            self.obey(document)
        elif self.on_put != "ignore":
            self.late.append(document)
        if self.on_put == "hang":
            await asyncio.Event().wait()
        return web.Response()
