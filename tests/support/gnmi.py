"""A gNMI switch on a real gRPC server, and the certificates for it."""

import asyncio
import datetime
import ipaddress
import json
import re
import time
from types import SimpleNamespace

import grpc
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from pygnmi.spec.v080 import gnmi_pb2, gnmi_pb2_grpc

from tests.support.processes import PATIENCE

EIGHT_DAYS = 8 * 86400
_KEY = r"\[([^=]*)=((?:\\]|[^]])*)\]"  # A value writes `]` as `\]`.


def interface(name, **leaves):
    """A port that is up. A keyword is a counter's name."""
    start = f"/interfaces/interface[name={name}]"
    counters = {"in_octets": 10**15, "out_octets": 10**15, "link_transitions": 5} | leaves
    return {
        f"{start}/state/oper-status": "UP",
        f"{start}/state/admin-status": "UP",
        f"{start}/ethernet/state/port-speed": "openconfig-if-ethernet:SPEED_400GB",
        **{f"{start}/state/counters/{x.replace('_', '-')}": n for x, n in counters.items()},
    }


def neighbour(name, system, port, id=1):
    start = f"/lldp/interfaces/interface[name={name}]/neighbors/neighbor[id={id}]/state"
    return {f"{start}/system-name": system, f"{start}/port-id": port}


def managed_at(name, address):
    """The leaf that gives an interface an address."""
    start = f"/interfaces/interface[name={name}]/subinterfaces/subinterface[index=0]"
    return {f"{start}/ipv4/addresses/address[ip={address}]/state/ip": address}


def path_message(text):
    elements = re.findall(rf"/([^/\[]+)((?:{_KEY})*)", text)
    return gnmi_pb2.Path(
        elem=[
            {"name": x, "key": {key: y.replace("\\]", "]") for key, y in re.findall(_KEY, keys)}}
            for x, keys, *_ in elements
        ]
    )


def path_string(message):
    def keys(element):
        return "".join(f"[{key}=" + x.replace("]", "\\]") + "]" for key, x in element.key.items())

    return "".join(f"/{each.name}{keys(each)}" for each in message.elem)


class Switch(gnmi_pb2_grpc.gNMIServicer):
    """Like Arista's, it sends one leaf a message, stamped with when it last changed."""

    def __init__(self, name, leaves, *, tls=None, login=None, refuses=(), encoding="PROTO", port=0):
        """One that restarts needs a `port` that the system will not give out meanwhile."""
        self.leaves = {"/system/state/hostname": name, **leaves}
        self.tls, self.login, self.refuses, self.encoding = tls, login, refuses, encoding
        self.port, self.requests, self._streams = port, [], []
        self.syncs = True
        self.bad_login = grpc.StatusCode.UNAUTHENTICATED
        self.bad_path = grpc.StatusCode.INVALID_ARGUMENT
        self.writer = None  # If set, the only login that may Set. It may also read.
        self.sets, self.late = [], []  # What was asked for, and what has yet to happen.
        self.on_set = "obey"  # Or "ignore", "configure" only, or "hang" and keep it in `late`.
        self.wraps = False  # Like SONiC, answer a Get with {"module:leaf": value}.

    async def start(self):
        self._server = grpc.aio.server(options=[("grpc.so_reuseport", 0)])
        gnmi_pb2_grpc.add_gNMIServicer_to_server(self, self._server)
        address = f"127.0.0.1:{self.port}"
        if self.tls:
            pair = self.tls.server_key.read_bytes(), self.tls.server.read_bytes()
            credentials = grpc.ssl_server_credentials([pair], self.tls.ca.read_bytes(), True)
            self.port = self._server.add_secure_port(address, credentials)
        else:
            self.port = self._server.add_insecure_port(address)
        self.address = f"127.0.0.1:{self.port}"
        await self._server.start()
        return self

    async def stop(self):
        await self._server.stop(None)

    def send(self, leaves):
        self.leaves |= leaves
        for stream in self._streams:
            stream.put_nowait(leaves)

    def delete(self, path):
        self.leaves = {x: value for x, value in self.leaves.items() if not x.startswith(path)}
        for stream in self._streams:
            stream.put_nowait({path: None})

    async def Subscribe(self, requests, context):
        asked = (await context.read()).subscribe
        self.requests.append(asked)
        await self._admit(context, asked.encoding)
        paths = tuple("".join(f"/{x.name}" for x in each.path.elem) for each in asked.subscription)
        if any(path.startswith(self.refuses) for path in paths):
            await context.abort(self.bad_path, "no such path")
        self._streams.append(stream := asyncio.Queue())
        try:
            await self._write(context, paths, dict(self.leaves))
            await context.write(gnmi_pb2.SubscribeResponse(sync_response=self.syncs))
            while True:
                await self._write(context, paths, await stream.get())
        finally:
            self._streams.remove(stream)

    async def Get(self, request, context):
        await self._admit(context, request.encoding)
        (asked,) = map(path_string, request.path)
        if re.sub(_KEY, "", asked).startswith(self.refuses):
            await context.abort(self.bad_path, "no such path")
        pattern, reply = re.escape(asked).replace(r"\*", ".+"), gnmi_pb2.Notification()
        for path, value in self.leaves.items():
            if re.fullmatch(pattern, path):
                wrapped = {f"openconfig:{path.rpartition('/')[2]}": value} if self.wraps else value
                reply.update.add(path=path_message(path), val=self._typed(wrapped))
        if not reply.update:
            await context.abort(grpc.StatusCode.NOT_FOUND, "no such data")
        return gnmi_pb2.GetResponse(notification=[reply])

    async def Set(self, request, context):
        if await self._admit(context) != self.writer and self.writer:
            await context.abort(grpc.StatusCode.PERMISSION_DENIED, "read-only")
        self.sets.append(request)
        (update,) = request.update
        path, enabled = path_string(update.path), json.loads(update.val.json_ietf_val)
        state, status = path.replace("/config/enabled", "/state"), "UP" if enabled else "DOWN"
        change = {path: enabled, f"{state}/admin-status": status, f"{state}/oper-status": status}
        if self.on_set == "hang":
            self.late.append(change)
            await asyncio.Event().wait()
        self.send({"obey": change, "configure": {path: enabled}, "ignore": {}}[self.on_set])
        return gnmi_pb2.SetResponse(response=[{"path": update.path, "op": "UPDATE"}])

    async def _admit(self, context, encoding=None):
        sent = dict(context.invocation_metadata())
        login = sent.get("username"), sent.get("password")
        if self.login and login not in (self.login, self.writer):
            await context.abort(self.bad_login, f"wrong: {sent.get('password')}")
        if encoding is not None and gnmi_pb2.Encoding.Name(encoding) != self.encoding:
            await context.abort(grpc.StatusCode.UNIMPLEMENTED, "unsupported encoding")
        return login

    async def _write(self, context, paths, leaves):
        for path, value in leaves.items():
            message = gnmi_pb2.Notification(timestamp=int((time.time() - EIGHT_DAYS) * 1e9))
            if value is None:
                message.delete.append(path_message(path))
            elif re.sub(_KEY, "", path).startswith(paths):
                message.update.add(path=path_message(path), val=self._typed(value))
            await context.write(gnmi_pb2.SubscribeResponse(update=message))

    def _typed(self, value):
        if self.encoding != "PROTO" or isinstance(value, dict):
            text = json.dumps(str(value) if type(value) is int else value)
            return {"json_ietf_val": text.encode()}
        kinds = {int: "uint_val", float: "double_val", str: "string_val", bool: "bool_val"}
        return {kinds[type(value)]: value}


async def eventually(attempt):
    """The first result of an async function that is not false."""
    async with asyncio.timeout(PATIENCE):
        while not (result := await attempt()):  # noqa: ASYNC110
            await asyncio.sleep(0.01)
    return result


def certificates(folder):
    """A CA, and what it signed for a server on loopback and for a client."""
    files, now = {}, datetime.datetime.now(datetime.UTC)
    keys = {name: ec.generate_private_key(ec.SECP256R1()) for name in ("ca", "server", "client")}
    names = {x: x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, x)]) for x in keys}
    hosts = [x509.IPAddress(ipaddress.ip_address("127.0.0.1")), x509.DNSName("switch.example.org")]
    for name, key in keys.items():
        day = datetime.timedelta(days=1)
        signed = (
            x509.CertificateBuilder(
                names["ca"], names[name], key.public_key(), len(files) + 1, now - day, now + day
            )
            .add_extension(x509.BasicConstraints(name == "ca", None), critical=True)
            .add_extension(x509.SubjectAlternativeName(hosts), critical=False)
            .sign(keys["ca"], hashes.SHA256())
        )
        pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
        files |= {name: folder / f"{name}.pem", f"{name}_key": folder / f"{name}.key"}
        files[name].write_bytes(signed.public_bytes(pem))
        files[f"{name}_key"].write_bytes(
            key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain)
        )
    return SimpleNamespace(**files)
