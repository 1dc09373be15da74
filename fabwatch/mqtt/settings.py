"""Settings for an MQTT broker's address, credentials and topics."""

import ssl
from typing import Annotated, Self
from urllib.parse import quote, urlsplit

from pydantic import AfterValidator, model_validator

from fabwatch.model.secret_settings import SecretFile, SecretSettings, SecretVariable
from fabwatch.model.settings import ConfigPath, Count
from fabwatch.util.net import parse_url, tls_context

AGENTS_TOPIC = "fabwatch/agents"

_PORTS = {"mqtt": 1883, "mqtts": 8883}
_MAX_LEVEL = 255


def _check_url(text: str) -> str:
    url = parse_url(text, tuple(_PORTS))
    if url and url.path in ("", "/") and not (url.query or url.fragment or "@" in url.netloc):
        return text
    raise ValueError("expected mqtt://host:port or mqtts://host:port, with no user or path in it")


def _check_filter(text: str) -> str:
    *parents, last = text.split("/")
    names = [x for x in parents if x != "+"] + [last] * (last not in ("+", "#"))
    if not (0 < len(text) <= 1024 and text.isprintable()) or set("".join(names)) & set("+#"):
        raise ValueError("expected a topic filter, in which + is a whole level and # the last one")
    return text


def _check_prefix(text: str) -> str:
    if not (0 < len(text) <= 1024 and text.isprintable()) or set(text) & set("+#$"):
        raise ValueError("expected a topic such as site/fabwatch, with no +, # or $")
    return text.removesuffix("/")


TopicFilter = Annotated[str, AfterValidator(_check_filter)]
TopicPrefix = Annotated[str, AfterValidator(_check_prefix)]


def topic_under(prefix: str, *names: str) -> str:
    """Build a topic. Each name is escaped, so that it is exactly one level."""
    levels = (quote(name[:_MAX_LEVEL], safe="", errors="replace") for name in names)
    return "/".join([prefix, *levels])


class BrokerSettings(SecretSettings):
    # The broker: `mqtt://HOST` (port 1883) or, for TLS, `mqtts://HOST` (8883). `:PORT` may follow.
    url: Annotated[str, AfterValidator(_check_url)]
    username: str | None = None  # The username at the broker.
    # A file that holds the password. Without TLS it is sent unencrypted.
    password_file: SecretFile | None = None
    password_env: SecretVariable | None = None  # Or an environment variable that holds it.
    ca_file: ConfigPath | None = None  # PEM certificates to trust in place of the system's.
    cert_file: ConfigPath | None = None  # A client certificate, in PEM.
    # The client certificate's unencrypted key, if that is in another file.
    key_file: ConfigPath | None = None

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if (self.password_file or self.password_env) and not self.username:
            raise ValueError("a password needs a username")
        if self.key_file and not self.cert_file:
            raise ValueError("key_file needs cert_file")
        if (self.ca_file or self.cert_file) and urlsplit(self.url).scheme != "mqtts":
            raise ValueError("ca_file and cert_file need a url that starts with mqtts://")
        return self

    @property
    def address(self) -> tuple[str, int]:
        url = urlsplit(self.url)
        return url.hostname or "", url.port or _PORTS[url.scheme]

    def credentials(self) -> tuple[str | None, ssl.SSLContext | None]:
        """Read the password and the certificates, which may be rotated between connections."""
        password = self.secret("password").read(verbatim=True)
        if urlsplit(self.url).scheme != "mqtts":
            return password, None
        return password, tls_context(self.ca_file, self.cert_file, self.key_file)


class PublishSettings(BrokerSettings):
    """The config's [agent] section."""

    # The agent's name, which must be unique. The default is the short host name.
    name: str | None = None
    topic: TopicPrefix = AGENTS_TOPIC  # Reports go to `TOPIC/FABRIC/NAME`.
    buffer: Count = 30  # How many reports to keep while the broker cannot be reached.
