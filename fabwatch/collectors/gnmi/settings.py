"""The `gnmi` section of the config."""

from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from fabwatch.collectors.base import CollectorSettings
from fabwatch.formats.gnmi.paths import PathRule, vendors
from fabwatch.formats.targets import TargetList
from fabwatch.model.secret_settings import SecretFile, SecretSettings, SecretVariable
from fabwatch.model.settings import ConfigPath


class ConnectionSettings(SecretSettings):
    """How to reach a switch. The collector and the actuator share these keys."""

    tls: bool = True  # Whether to use TLS. Without it, even the password is sent unencrypted.
    ca_file: ConfigPath | None = None  # PEM certificates to trust in place of the system's.
    cert_file: ConfigPath | None = None  # A client certificate, in PEM.
    key_file: ConfigPath | None = None  # The client certificate's unencrypted key.
    server_name: str | None = None  # The name in the certificates, if it is not the target's.
    # A user who may read the switches or, for the actuator, change them.
    username: str | None = Field(default=None, pattern=r"^[ -~]+$")
    password_file: SecretFile | None = None  # A file that holds the password.
    password_env: SecretVariable | None = None  # Or an environment variable that holds it.
    origin: str = ""  # The origin of the OpenConfig paths, for a switch that needs `openconfig`.

    @field_validator("targets", check_fields=False)
    @classmethod
    def _are_not_urls(cls, targets: tuple[str, ...]) -> tuple[str, ...]:
        if any("/" in each for each in targets):
            raise ValueError("expected HOST or HOST:PORT, with no scheme or path")
        return targets

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if bool(self.cert_file) != bool(self.key_file):
            raise ValueError("cert_file and key_file go together")
        if not self.tls and (self.ca_file or self.cert_file or self.server_name):
            raise ValueError("with tls = false, ca_file, cert_file and server_name have no use")
        if bool(self.username) != bool(self.password_file or self.password_env):
            raise ValueError("username goes with either password_file or password_env")
        return self


class SwitchSettings(CollectorSettings, ConnectionSettings):
    type: Literal["gnmi"] = "gnmi"  # Ethernet switches, over gNMI.
    # Host lists of `HOST` or `HOST:PORT`. The default port is 9339.
    targets: tuple[TargetList, ...] = Field(min_length=1)
    # `cumulus`, `junos`, `nvos` or `sonic`, to subscribe to that vendor's own paths too.
    vendor: str | None = None
    # Whether to ask only for values that changed. Some switches refuse this.
    suppress_redundant: bool = False
    path: tuple[PathRule, ...] = ()  # An extra gNMI path to subscribe to.
    # Maps each host interface's name to the name of its RDMA device.
    adapters: dict[str, str] = Field(default_factory=dict)
    # Patterns of switches, interfaces or `switch:interface` to leave out.
    exclude: tuple[str, ...] = ()

    @field_validator("vendor")
    @classmethod
    def _is_known(cls, vendor: str) -> str:
        if vendor not in vendors():
            *others, last = sorted(vendors())
            raise ValueError(f"expected {', '.join(others)} or {last}; leave it out for any other")
        return vendor
