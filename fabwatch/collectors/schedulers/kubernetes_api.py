"""Connects to a Kubernetes API server: by its address, from a pod, or through a kubeconfig."""

import asyncio
import os
import ssl
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Self

from pydantic import model_validator
from yarl import URL

from fabwatch.collectors import commands
from fabwatch.collectors.http import HttpClient, HttpUrl, Route, StatusError
from fabwatch.formats.schedulers import kubeconfig
from fabwatch.formats.schedulers.kubeconfig import Cluster, Context, Credential, Plugin, User
from fabwatch.model.secret_settings import SecretFile
from fabwatch.model.settings import ConfigPath, Settings
from fabwatch.util.errors import ParseError, SourceError
from fabwatch.util.secret import Secret, safe_path
from fabwatch.util.tasks import DaemonThreadExecutor

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_RENEW_BEFORE = 10  # Seconds before a plugin's credential expires.
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


class KubernetesConnection(Settings):
    # A kubeconfig. Outside a pod, the default is `$KUBECONFIG`, or else `~/.kube/config`.
    kubeconfig: SecretFile | None = None
    context: str | None = None  # The kubeconfig's context. The default is its current one.
    # The API's address, in place of a kubeconfig. In a pod, the default is its own cluster.
    url: HttpUrl | None = None
    token_file: SecretFile | None = None  # A file that holds a bearer token.
    ca_file: ConfigPath | None = None  # The PEM certificates to trust.


class ApiSettings(KubernetesConnection):
    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if (self.kubeconfig or self.context) and (self.url or self.token_file or self.ca_file):
            raise ValueError("give kubeconfig and context, or url, token_file and ca_file")
        return self


@dataclass(frozen=True)
class _Tls:
    """The certificates and the key, as PEM."""

    verify: bool
    authority: bytes | None
    certificate: bytes | None
    key: bytes | None = field(repr=False)

    def context(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        loading = "the certificate authority"
        try:
            if not self.verify:
                context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
            elif self.authority is None:
                context.load_default_certs()
            else:
                context.load_verify_locations(cadata=self.authority.decode("ascii", "ignore"))
            if self.certificate is not None:
                loading = "the client certificate and its key"
                # ssl takes a key only from a file. This one is never on a disk.
                with open(os.memfd_create("key"), "wb", buffering=0) as file:  # noqa: PTH123
                    file.write(b"\n".join((self.certificate, self.key or b"")))
                    context.load_cert_chain(f"/proc/self/fd/{file.fileno()}", password="")
        except (ssl.SSLError, ValueError):
            raise SourceError(f"cannot load {loading}: expected unencrypted PEM") from None
        return context


class KubernetesApi:
    """Reads its files again for each request, so that credentials can be rotated."""

    def __init__(self, settings: ApiSettings, timeout: float) -> None:
        self._settings, self._timeout = settings, timeout
        self._client = HttpClient("the Kubernetes API", timeout)
        self._lock, self._thread = asyncio.Lock(), DaemonThreadExecutor()
        # Once chosen it stays, so that `kubectl config use-context` cannot switch the cluster.
        self.context = settings.context
        self._tls: tuple[_Tls, ssl.SSLContext] | None = None
        self._issued: tuple[Context, Credential] | None = None  # By an exec plugin.

    async def get(self, path: str, query: Mapping[str, str]) -> bytes:
        return await self._request(path, partial(self._client.get, params=query))

    async def send(
        self, method: str, path: str, query: Mapping[str, str], media_type: str, document: object
    ) -> bytes:
        headers = {"Content-Type": f"application/{media_type}"}
        send = partial(self._client.send, method, document=document, params=query, headers=headers)
        return await self._request(path, send)

    async def _request(self, path: str, call: Callable[..., Awaitable[bytes]]) -> bytes:
        async with self._lock:
            server, token, route = await self._prepare()
        try:
            return await call(f"{server}/{path}", token=token, route=route)
        except StatusError as error:
            if error.status == HTTPStatus.UNAUTHORIZED:
                self._issued = None
            raise

    async def close(self) -> None:
        await self._client.close()

    async def _prepare(self) -> tuple[str, str | None, Route]:
        context, token, tls = await self._thread.call(self._read_files)
        cluster, plugin = context.cluster, context.user.exec
        if plugin and not (token or tls.certificate):
            issued = await self._credential(context, plugin, tls.authority)
            token = Secret("the exec plugin's token", inline=issued.token or None).read()
            certificate = issued.client_certificate_data or None
            tls = _Tls(tls.verify, tls.authority, certificate, issued.client_key_data)
        if not self._tls or self._tls[0] != tls:
            self._tls = tls, await self._thread.call(tls.context)
        route = Route(self._tls[1], cluster.tls_server_name, cluster.proxy_url)
        return cluster.server.rstrip("/"), token, route

    def _read_files(self) -> tuple[Context, str | None, _Tls]:
        _, cluster, user = context = self._find_cluster()
        tls = _Tls(
            not cluster.insecure_skip_tls_verify,
            cluster.certificate_authority_data or _read(cluster.certificate_authority),
            user.client_certificate_data or _read(user.client_certificate),
            user.client_key_data or _read(user.client_key),
        )
        return context, Secret("token", user.token_file, inline=user.token).read(), tls

    def _find_cluster(self) -> Context:
        settings, host = self._settings, os.environ.get("KUBERNETES_SERVICE_HOST")
        url, token_file, ca_file = settings.url, settings.token_file, settings.ca_file
        if not url:
            if settings.kubeconfig or settings.context or not (host or token_file or ca_file):
                return self._from_kubeconfig()
            if not host:
                raise SourceError("not running in a pod, so token_file and ca_file need a url")
            port = int(os.environ.get("KUBERNETES_SERVICE_PORT", "443"))
            url = str(URL.build(scheme="https", host=host, port=port))
            # The pod's own token goes to no server but its cluster's.
            token_file = token_file or SERVICE_ACCOUNT / "token"
            ca_file = ca_file or SERVICE_ACCOUNT / "ca.crt"
        cluster = Cluster.model_construct(server=url, certificate_authority=ca_file)
        return Context("", cluster, User.model_construct(token_file=token_file))

    def _from_kubeconfig(self) -> Context:
        paths = [self._settings.kubeconfig] if self._settings.kubeconfig else _default_kubeconfigs()
        files = {}
        try:
            for path in paths:
                where = safe_path(path)
                files[path] = kubeconfig.parse_kubeconfig(_read(path) or b"")
            where = ":".join(map(str, paths))
            context = kubeconfig.choose_context(files, self.context)
        except ParseError as error:
            raise SourceError(f"kubeconfig {where}: {error}") from None
        self.context, server = context.name, URL(context.cluster.server)
        # kubectl sends no credentials over plain HTTP, so a file's owner does not expect that.
        is_private = server.scheme == "https" or server.host in _LOOPBACK
        return context if is_private else context._replace(user=User())

    async def _credential(
        self, context: Context, plugin: Plugin, authority: bytes | None
    ) -> Credential:
        if self._issued and self._issued[0] == context:
            expiry = self._issued[1].expiration_timestamp
            if not expiry or time.time() < expiry.timestamp() - _RENEW_BEFORE:
                return self._issued[1]
        name = f"the kubeconfig's exec plugin {plugin.command}"
        if plugin.interactive_mode == "Always":
            raise SourceError(f"{name} needs a terminal; use a service account's token")
        added = kubeconfig.plugin_environment(plugin, context.cluster, authority)
        output = await commands.run(
            plugin.command, *plugin.args, seconds=self._timeout / 2, env=os.environ | added
        )
        if output.status:  # What it printed may hold a secret.
            raise SourceError(f"{name} exited with {output.status}; run it by hand to see why")
        try:
            self._issued = context, kubeconfig.parse_credential(output.stdout)
        except ParseError as error:
            raise SourceError(f"{name} printed no ExecCredential: {error}") from None
        return self._issued[1]


def _default_kubeconfigs() -> list[Path]:
    listed = os.environ.get("KUBECONFIG")
    names = listed.split(":") if listed else [os.path.expanduser("~/.kube/config")]  # noqa: PTH111
    if paths := [Path(name) for name in names if os.path.exists(name)]:  # noqa: PTH110
        return paths
    where = "$KUBECONFIG" if listed else names[0]
    raise SourceError(
        f"not running in a pod, and there is no file at {where}: set kubeconfig or url"
    )


def _read(path: Path | None) -> bytes | None:
    try:
        return path.read_bytes() if path else None
    except OSError as error:
        raise SourceError(f"cannot read {safe_path(path or Path())}: {error.strerror}") from None
