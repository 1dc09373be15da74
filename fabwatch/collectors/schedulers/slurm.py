"""Reads jobs from Slurm, through squeue or slurmrestd."""

import base64
import json
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from typing import Literal, Self

from pydantic import Field, model_validator

from fabwatch.collectors import commands
from fabwatch.collectors.base import CollectorContext
from fabwatch.collectors.http import HttpClient, HttpUrl, StatusError
from fabwatch.collectors.schedulers.base import ClusterScheduler, Scheduler, SchedulerSettings
from fabwatch.formats.schedulers import slurm_json, slurm_text
from fabwatch.formats.schedulers.listing import Listing
from fabwatch.model.secret_settings import SecretFile, SecretVariable
from fabwatch.model.settings import ConfigPath, Duration, Settings
from fabwatch.util.errors import SetupError, SourceError

_API_VERSIONS = tuple(f"v0.0.{number}" for number in range(44, 36, -1))  # 25.11 back to 21.08.


class SlurmConnection(Settings):
    # The folder of Slurm's commands. By default the PATH and the usual folders are searched.
    bin_dir: ConfigPath | None = None
    # The address of slurmrestd. With no `url` or `socket`, Slurm's commands are run.
    url: HttpUrl | None = None
    socket: ConfigPath | None = None  # The Unix socket of slurmrestd, in place of `url`.
    # A file that holds a JWT, with or without `SLURM_JWT=` before it.
    token_file: SecretFile | None = None
    token_env: SecretVariable | None = None  # Or an environment variable that holds it.
    user: str | None = None  # Sent as `X-SLURM-USER-NAME`. The default is the token's.
    ca_file: ConfigPath | None = None  # PEM certificates to trust in place of the system's.
    # The default is the newest served, from `v0.0.44` back to `v0.0.37`.
    api_version: str | None = Field(default=None, pattern=r"^v0\.0\.[0-9]+$")


class SlurmSettings(SlurmConnection, SchedulerSettings):
    type: Literal["slurm"] = "slurm"  # Slurm, by its commands or by slurmrestd.
    every: Duration = 30.0  # The least time between two readings.

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if self.url and self.socket:
            raise ValueError("give url or socket, not both")
        if self.bin_dir and (self.url or self.socket):
            raise ValueError("bin_dir is for Slurm's commands, which slurmrestd replaces")
        for key in ("token_file", "token_env", "user", "ca_file", "api_version"):
            if getattr(self, key) and not (self.url or self.socket):
                raise ValueError(f"{key} is for slurmrestd: give its url or socket too")
        return self

    def build(self, name: str, context: CollectorContext) -> Scheduler:
        return (SlurmRest if self.url or self.socket else SlurmCommands)(self, context.clock)


class SlurmCommands(ClusterScheduler):
    method = "through squeue"

    def __init__(self, settings: SlurmSettings, clock: Callable[[], float]) -> None:
        super().__init__(settings, clock)
        self._folder = settings.bin_dir

    async def list_jobs(self) -> Listing:
        text = await self.run("squeue", "--all", "--states=all", "--json")
        return await self._parser.call(lambda: slurm_json.parse_jobs(text))

    async def list_unschedulable(self) -> frozenset[str]:
        text = await self.run("sinfo", "--all", "--noheader", f"--format={slurm_text.SINFO_FORMAT}")
        return slurm_text.parse_unschedulable(text)

    async def run(self, name: str, *arguments: str) -> str:
        output = await commands.run(self._find(name), *arguments, seconds=self._timeout)
        if output.status:
            message = await self._parser.call(lambda: slurm_json.parse_error_message(output.stdout))
            raise SourceError(f"{name} failed: {message or output.error_text}")
        return output.stdout

    def _find(self, name: str) -> str:
        if self._folder:
            return str(self._folder.absolute() / name)
        try:
            return commands.find_tool(name, "slurm-client")
        except SetupError as error:
            raise SourceError(f"{error}, or set bin_dir to its folder") from None


class SlurmRest(ClusterScheduler):
    def __init__(self, settings: SlurmSettings, clock: Callable[[], float]) -> None:
        super().__init__(settings, clock)
        self._settings = settings
        self._url = (settings.url or "http://localhost").rstrip("/")
        self._versions = (settings.api_version,) if settings.api_version else _API_VERSIONS
        self.version = self._versions[0]
        self._client = HttpClient(
            "slurmrestd", settings.timeout, ca_file=settings.ca_file, socket=settings.socket
        )

    async def list_jobs(self) -> Listing:
        body = await self.get("jobs")
        self.method = f"through slurmrestd {self.version}"
        return await self._parser.call(lambda: slurm_json.parse_jobs(body))

    async def list_unschedulable(self) -> frozenset[str]:
        if (body := await self.request(self.version, "nodes")) is None:
            raise SourceError("slurmrestd does not serve the nodes")
        return await self._parser.call(lambda: slurm_json.parse_unschedulable(body))

    async def close(self) -> None:
        await self._client.close()

    async def get(self, what: str) -> bytes:
        # Try the last working version first. An upgrade of Slurm can remove it.
        for version in dict.fromkeys((self.version, *self._versions)):
            if (body := await self.request(version, what)) is not None:
                self.version = version
                return body
        tried = " to ".join(dict.fromkeys((self._versions[-1], self._versions[0])))
        raise SourceError(f"slurmrestd does not serve {tried}; check url and api_version")

    async def request(self, version: str, what: str, post: object = None) -> bytes | None:
        """Fetch a resource or post to it. Return None if this version has no such path."""
        try:
            url, headers = f"{self._url}/slurm/{version}/{what}", self._credentials()
            if post:
                return await self._client.send("POST", url, post, headers=headers)
            return await self._client.get(url, headers=headers)
        except StatusError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return None
            if message := slurm_json.parse_error_message(error.body):
                raise SourceError(f"{error}; {message}. Check the token, and slurmctld") from None
            raise

    def _credentials(self) -> dict[str, str]:
        settings = self._settings
        # The prefix is how `scontrol token` prints it.
        token = (settings.secret("token").read() or "").removeprefix("SLURM_JWT=")
        headers = {"X-SLURM-USER-TOKEN": token, "X-SLURM-USER-NAME": settings.user or _owner(token)}
        return {name: value for name, value in headers.items() if value}


def _owner(token: str) -> str:
    """Read the user's name from a JWT. Older versions of slurmrestd need it in a header too."""
    with suppress(ValueError, LookupError, TypeError):
        return str(json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "=="))["sun"])
    return ""
