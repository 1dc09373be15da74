"""A real kube-apiserver and etcd on loopback. Nothing runs pods: the tests write their status."""

import json
import ssl
import subprocess
import urllib.error
import urllib.request
from contextlib import ExitStack, contextmanager

import yaml

from tests.support.deployment import DEPLOY, output, tool
from tests.support.gnmi import certificates
from tests.support.processes import PATIENCE, free_port, until

ADMIN_TOKEN = "admin-secret"
_GROUPS = {"ResourceClaim": "resource.k8s.io/v1", "ResourceClaimTemplate": "resource.k8s.io/v1"}


@contextmanager
def kube_apiserver(folder):
    programs = tool("etcd"), tool("kube-apiserver")
    server = ApiServer(folder)
    with ExitStack() as stack:
        log = stack.enter_context((folder / "log").open("w"))
        for program, flags in zip(programs, server.flags(), strict=True):
            argv = [program, *(f"--{name}={value}" for name, value in flags.items())]
            process = stack.enter_context(subprocess.Popen(argv, stdout=log, stderr=log, env={}))
            stack.callback(process.kill)

        def is_ready():
            assert process.poll() is None, (folder / "log").read_text()[-3000:]
            try:
                return server.send("GET", "readyz")
            except (OSError, AssertionError):
                return False

        until(is_ready, "the API server")
        yield server


class ApiServer:
    def __init__(self, folder):
        self.folder, self.port, self.files = folder, free_port(), certificates(folder)
        self.url = f"https://127.0.0.1:{self.port}"
        trust = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        trust.load_verify_locations(self.files.ca)
        self._opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=trust)
        )

    def flags(self):
        clients, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        (self.folder / "tokens").write_text(f"{ADMIN_TOKEN},admin,1,system:masters\n")
        etcd = {
            "data-dir": self.folder / "etcd",
            "listen-client-urls": clients,
            "advertise-client-urls": clients,
            "listen-peer-urls": peers,
            "initial-advertise-peer-urls": peers,
            "initial-cluster": f"default={peers}",
            "heartbeat-interval": 10,
            "election-timeout": 100,
        }
        return etcd, {
            "etcd-servers": clients,
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "secure-port": self.port,
            "endpoint-reconciler-type": "none",
            "tls-cert-file": self.files.server,
            "tls-private-key-file": self.files.server_key,
            "client-ca-file": self.files.ca,
            "token-auth-file": self.folder / "tokens",
            "authorization-mode": "RBAC",
            "service-account-key-file": self.files.server,
            "service-account-signing-key-file": self.files.server_key,
            "service-account-issuer": "https://127.0.0.1",
            "service-cluster-ip-range": "10.0.0.0/24",
            "disable-admission-plugins": "ServiceAccount",
        }

    def send(self, method, path, body=None, patch="merge-patch+json"):
        kind = patch if method == "PATCH" else "json"
        headers = {"Authorization": f"Bearer {ADMIN_TOKEN}", "Content-Type": f"application/{kind}"}
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(f"{self.url}/{path}", data, headers, method=method)
        try:
            with self._opener.open(request, timeout=PATIENCE) as reply:
                return reply.read().decode()
        except urllib.error.HTTPError as error:
            raise AssertionError(f"{method} {path}: {error.read().decode()}") from None

    def create(self, thing, kind=None, namespace=None):
        """Create an object with its status, and return its path. A misspelt field is refused."""
        kind, metadata = kind or thing["kind"], thing["metadata"]
        version = thing.get("apiVersion") or _GROUPS.get(kind, "v1")
        namespace = metadata.get("namespace", namespace)
        scope = f"namespaces/{namespace}/" if namespace and not kind.startswith("Cluster") else ""
        path = f"{'apis' if '/' in version else 'api'}/{version}/{scope}{kind.lower()}s"
        self.send("POST", f"{path}?fieldValidation=Strict", thing)
        path += f"/{metadata['name']}"
        if status := thing.get("status"):
            self.send("PATCH", f"{path}/status?fieldValidation=Strict", {"status": status})
        return path

    def install_chart(self, release, config):
        """Send the whole chart to the server, and return its service account's token."""
        values = json.dumps({"config": config, "serviceMonitor": {"enabled": False}})
        flags = "--namespace=ops", f"--values={DEPLOY}/helm/gpu-cluster.yaml", "--values=-"
        chart = DEPLOY / "helm/fabwatch"
        text = output(tool("helm"), "template", release, chart, *flags, input=values)
        for each in filter(None, yaml.safe_load_all(text)):
            self.create(each, namespace="ops")
        return self.token("ops", f"{release}-fabwatch")

    def token(self, namespace, account):
        path = f"api/v1/namespaces/{namespace}/serviceaccounts/{account}/token"
        return json.loads(self.send("POST", path, {"spec": {}}))["status"]["token"]
