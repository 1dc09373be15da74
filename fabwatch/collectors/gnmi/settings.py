"""The `gnmi` section of the config."""

from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from fabwatch.collectors.base import CollectorSettings
from fabwatch.formats.gnmi.paths import PathRule, vendors
from fabwatch.formats.targets import TargetList
from fabwatch.model.secret_settings import SecretFile, SecretVariable
from fabwatch.model.settings import ConfigPath


class SwitchSettings(CollectorSettings):
    type: Literal["gnmi"] = "gnmi"  # Ethernet switches.
    # Host lists of `HOST` or `HOST:PORT`. The default port is 9339.
    targets: tuple[TargetList, ...] = Field(min_length=1)
    tls: bool = True  # Without it, everything is sent in the clear, the password too.
    ca_file: ConfigPath | None = None  # The PEM certificates to trust, not the system's.
    cert_file: ConfigPath | None = None  # A client certificate, in PEM.
    key_file: ConfigPath | None = None  # Its unencrypted key.
    server_name: str | None = None  # The name in the certificates, if it is not the target's.
    username: str | None = Field(default=None, pattern=r"^[ -~]+$")  # A user who may read.
    password_file: SecretFile | None = None  # Holds the password.
    password_env: SecretVariable | None = None  # Or a variable that holds it.
    vendor: str | None = None  # `cumulus`, `junos` or `nvos`, to ask for its paths as well.
    origin: str = ""  # Of the OpenConfig paths, for a switch that wants `openconfig`.
    suppress_redundant: bool = False  # Ask only for what changed. Some switches refuse it.
    path: tuple[PathRule, ...] = ()  # A gNMI path of your own.
    # Hosts' interfaces, each with the name of its RDMA device.
    adapters: dict[str, str] = Field(default_factory=dict)
    exclude: tuple[str, ...] = ()  # Patterns for a switch, an interface or `switch:interface`.

    @field_validator("targets")
    @classmethod
    def _are_not_urls(cls, targets: tuple[str, ...]) -> tuple[str, ...]:
        if any("/" in each for each in targets):
            raise ValueError("expected HOST or HOST:PORT, with no scheme or path")
        return targets

    @field_validator("vendor")
    @classmethod
    def _is_known(cls, vendor: str) -> str:
        if vendor not in vendors():
            *others, last = sorted(vendors())
            raise ValueError(f"expected {', '.join(others)} or {last}; leave it out for any other")
        return vendor

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if bool(self.cert_file) != bool(self.key_file):
            raise ValueError("cert_file and key_file go together")
        if not self.tls and (self.ca_file or self.cert_file or self.server_name):
            raise ValueError("with tls = false, ca_file, cert_file and server_name have no use")
        if bool(self.username) != bool(self.password_file or self.password_env):
            raise ValueError("username goes with either password_file or password_env")
        return self
