"""Builds a mail, and hands it to an SMTP server. No error quotes the server, which may echo."""

import asyncio
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from email.message import EmailMessage
from email.policy import SMTP
from typing import Annotated, NamedTuple, Self
from urllib.parse import urlsplit

import aiosmtplib
from pydantic import AfterValidator, SecretStr, model_validator

from fabwatch.model.secret_settings import SecretFile, SecretVariable
from fabwatch.model.settings import ConfigPath
from fabwatch.util.net import explain_error, parse_url, tls_context
from fabwatch.util.units import printable
from fabwatch_exporters.receivers.base import DeliveryError, ReceiverSettings

# Less than SMTP allows. With `%`, `!` or quotes, a user's name could choose where its mail goes.
ADDRESS = re.compile(r"(?=.{,254}$)\w[\w+'-]*(\.[\w+'-]+)*@[\w-]+(\.[\w-]+)*", re.ASCII)

_PORTS = {"smtp": 587, "smtps": 465}
_POLICY = SMTP.clone(cte_type="7bit", max_line_length=200)  # A shorter line would split an ID.
_QUIT_TIMEOUT = 1.0  # Seconds.
_HINTS = {
    aiosmtplib.SMTPAuthenticationError: "the login",
    aiosmtplib.SMTPSenderRefused: "the sender",
    aiosmtplib.SMTPDataError: "the message",
}


def _check_url(text: str) -> str:
    url = parse_url(text, tuple(_PORTS))
    if url and url.path in ("", "/") and not (url.query or url.fragment or "@" in url.netloc):
        return text
    raise ValueError("expected smtp://host:port or smtps://host:port, with no user or path in it")


def check_address(text: str) -> str:
    if not ADDRESS.fullmatch(text):
        raise ValueError(f"expected one address, such as on-call@example.org, got {text!r}")
    return text


MailAddress = Annotated[str, AfterValidator(check_address)]


class SmtpSettings(ReceiverSettings):
    # The server: `smtp://HOST` (port 587, STARTTLS) or `smtps://HOST` (465). `:PORT` may follow.
    url: Annotated[str, AfterValidator(_check_url)]
    starttls: bool = True  # If false, `smtp://` is not encrypted, as for a relay on this host.
    ca_file: ConfigPath | None = None  # PEM certificates to trust in place of the system's.
    username: str | None = None  # The username at the server.
    password_file: SecretFile | None = None  # A file that holds the password.
    password_env: SecretVariable | None = None  # Or an environment variable that holds it.
    sender: MailAddress  # The address that mail comes from.

    @model_validator(mode="after")
    def _check_login(self) -> Self:
        if bool(self.username) != bool(self.password_file or self.password_env):
            raise ValueError("give username together with password_file or password_env")
        if self.username and not self.starttls and urlsplit(self.url).scheme == "smtp":
            raise ValueError("a password is never sent unencrypted; remove starttls = false")
        return self


class Refusal(NamedTuple):
    """A server's answer to one recipient."""

    code: int
    is_policy: bool  # Such as "relaying denied", which is no fault of the address.

    @property
    def is_permanent(self) -> bool:
        return self.code >= 500

    def __str__(self) -> str:
        return f"SMTP {self.code}" + ": check username, and who may relay" * self.is_policy


class MailServer:
    def __init__(self, settings: SmtpSettings) -> None:
        self._settings, self._trust = settings, tls_context(settings.ca_file)
        self._password = SecretStr(settings.secret("password").read(verbatim=True) or "")

    def message_id(self, name: str) -> str:
        return f"<fabwatch.{name}@{self._settings.sender.partition('@')[2]}>"

    def compose(
        self, name: str, time: float, to: Sequence[str], subject: str, lines: Sequence[str]
    ) -> EmailMessage:
        """Build a mail in plain text. `name` makes its Message-ID."""
        mail = EmailMessage(_POLICY)
        mail["From"], mail["To"] = f"fabwatch <{self._settings.sender}>", ", ".join(to)
        # The library would decode an encoded word, which can hold a line break.
        mail["Subject"] = printable(subject).replace("=?", "= ?")
        mail["Date"], mail["Message-ID"] = datetime.fromtimestamp(time, UTC), self.message_id(name)
        mail["Auto-Submitted"] = "auto-generated"  # So that no one's absence is sent back.
        mail.set_content("\n".join(map(printable, lines)))
        return mail

    async def send(self, mail: EmailMessage, to: Sequence[str]) -> dict[str, Refusal]:
        """Return the recipients that were refused. Raise DeliveryError for any other failure."""
        retry, timeout = True, self._settings.timeout
        try:
            refused = await self._exchange(mail, to)
            return {x: Refusal(code, text.startswith("5.7.")) for x, code, text in refused}
        except TimeoutError:
            reason = f"no answer from the mail server in {timeout:g} s"
        except aiosmtplib.SMTPResponseException as error:
            what = _HINTS.get(type(error), "the session")
            reason = f"the mail server refused {what} (SMTP {error.code})"
            retry = error.code < 500 or not isinstance(error, aiosmtplib.SMTPDataError)
        except OSError as error:
            reason = f"cannot reach the mail server: {explain_error(error.__cause__ or error)}"
        except aiosmtplib.SMTPException as error:
            lacks = "STARTTLS" if "STARTTLS" in error.message else "login that fabwatch can use"
            reason = f"the mail server offers no {lacks}; check the address"
        raise DeliveryError(reason, retry)  # Raised here so that it has no chained error.

    async def _exchange(self, mail: EmailMessage, to: Sequence[str]) -> list[tuple[str, int, str]]:
        settings, url = self._settings, urlsplit(self._settings.url)
        client = aiosmtplib.SMTP(
            hostname=url.hostname,
            port=url.port or _PORTS[url.scheme],
            use_tls=url.scheme == "smtps",
            start_tls=url.scheme == "smtp" and settings.starttls,
            tls_context=self._trust,
            username=settings.username or None,
            password=self._password.get_secret_value(),
            timeout=None,
        )
        try:
            async with asyncio.timeout(settings.timeout):
                await client.connect()
                replies, _ = await client.sendmail(settings.sender, to, bytes(mail))
            with suppress(aiosmtplib.SMTPException, OSError):  # The mail has been accepted.
                await client.quit(timeout=_QUIT_TIMEOUT)
            return [(address, x.code, x.message) for address, x in replies.items()]
        except aiosmtplib.SMTPRecipientsRefused as error:
            return [(x.recipient, x.code, x.message) for x in error.recipients]
        finally:
            client.close()
