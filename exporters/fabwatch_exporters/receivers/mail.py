"""Sends alerts by mail: to those on call, and to the owners of jobs that the network killed."""

import hashlib
import logging
import time
from collections.abc import Sequence
from email.message import EmailMessage
from typing import Annotated, Literal, Self

import aiohttp
from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from fabwatch.model.alert import Alert, AlertType
from fabwatch.util.tasks import in_thread
from fabwatch.util.units import DAY
from fabwatch_exporters.receivers.base import DeliveryError, Receiver, listed
from fabwatch_exporters.receivers.escaping import cut
from fabwatch_exporters.receivers.message import LINK_TEXT, digest
from fabwatch_exporters.receivers.smtp import (
    ADDRESS,
    MailAddress,
    MailServer,
    SmtpSettings,
    check_address,
)

_MAX_ITEMS, _MAX_SUBJECT = 500, 180
_MAX_REMEMBERED = 50_000
_OWNER_RETRIED_FOR = DAY

log = logging.getLogger(__name__)


class EmailSettings(SmtpSettings):
    type: Literal["email"]  # Mail, to those on call and to jobs' owners.
    # The on-call address, or a list of them.
    to: Annotated[tuple[MailAddress, ...], BeforeValidator(listed)] = ()
    # Tell `USER@DOMAIN` when the network kills their job. By default no owner is told.
    owner_domain: str | None = None
    # Owners' addresses by user name, ahead of `owner_domain`. An empty one leaves that user out.
    owners: dict[str, Annotated[str, AfterValidator(lambda x: x and check_address(x))]] = Field(
        default_factory=dict
    )

    @model_validator(mode="after")
    def _check_recipients(self) -> Self:
        if self.owner_domain is not None and not ADDRESS.fullmatch(f"user@{self.owner_domain}"):
            raise ValueError("owner_domain must be a domain, such as example.org")
        if not (self.to or self.tells_owners):
            raise ValueError("give to, owner_domain or owners")
        return self

    @property
    def tells_owners(self) -> bool:
        return bool(self.owner_domain or self.owners)

    def owner_address(self, user: str) -> str | None:
        if user in self.owners or not self.owner_domain:
            return self.owners.get(user) or None
        domain = f"@{self.owner_domain}"
        address = user.removesuffix(domain) + domain
        return address if ADDRESS.fullmatch(address) else None

    def build(self) -> Receiver:
        return OnCallMail(MailServer(self), self.to)

    def build_all(self, name: str) -> dict[str, Receiver]:
        """Owners get a queue of their own, so that their mail never holds up an alert."""
        on_call = {name: self.build()} if self.to else {}
        return on_call | ({f"{name}/owners": OwnerMail(self)} if self.tells_owners else {})


class OnCallMail(Receiver):
    is_chat = True  # A storm must not fill a mailbox either.
    max_in_flight = 5000

    def __init__(self, server: MailServer, to: Sequence[str]) -> None:
        self._server, self._to = server, list(dict.fromkeys(to))
        self._owed: dict[str, list[str]] = {}  # By alert that some have had, those who have not.
        self._first: dict[str, str] = {}  # By thread, the ID of its first mail.

    async def send(self, session: aiohttp.ClientSession, alerts: Sequence[Alert]) -> None:
        to = list(dict.fromkeys(x for each in alerts for x in self._owed.get(each.id, self._to)))
        refused = await self._server.send(await in_thread(self._compose, alerts), to)
        listing = ", ".join(f"{address} ({why})" for address, why in refused.items())
        reason = f"the mail server refused {listing}"
        if len(refused) == len(self._to) or (refused and alerts[0].type is AlertType.TEST):
            raise DeliveryError(reason)
        owed = [address for address, why in refused.items() if not why.is_permanent]
        for alert in alerts:
            self._owed.pop(alert.id, None)
            self._owed |= {alert.id: owed} if owed else {}
        for known in (self._owed, self._first):
            while len(known) > _MAX_REMEMBERED:
                del known[next(iter(known))]
        if owed:
            raise DeliveryError(reason, retry=False, drop=False)
        if refused:
            log.warning("%s; the other recipients got the alert", reason)

    def _compose(self, alerts: Sequence[Alert]) -> EmailMessage:
        text, last = digest(alerts).first(_MAX_ITEMS), alerts[-1]
        lines = [*text.lines, *(["", f"{LINK_TEXT}: {text.url}"] if text.url else [])]
        subject, name = cut(text.headline, _MAX_SUBJECT), _hashed(*(x.id for x in alerts))
        mail = self._server.compose(name, last.time, self._to, subject, lines)
        if last.incident and all(
            x.incident and x.incident["id"] == last.incident["id"] for x in alerts
        ):
            # The root is no real mail. It holds the thread together after a restart.
            root = self._server.message_id(f"{last.incident['key']}.{last.incident['id']}")
            own = self._server.message_id(name)
            parents = [x for x in (root, self._first.setdefault(root, own)) if x != own]
            mail["In-Reply-To"], mail["References"] = parents[-1], " ".join(parents)
        return mail


class OwnerMail(Receiver):
    wants = frozenset()
    is_for_owners = True

    def __init__(self, settings: EmailSettings) -> None:
        self._settings, self._server = settings, MailServer(settings)
        self._refused_since: dict[str, float] = {}  # By alert.

    async def send(self, session: aiohttp.ClientSession, alerts: Sequence[Alert]) -> None:
        (alert,), settings = alerts, self._settings
        if alert.owner is None:  # A test must not go to any owner.
            to: str | None = next(iter(settings.to), settings.sender)
        else:
            to = settings.owner_address(alert.owner)
        if not to:
            raise DeliveryError("a job's owner no longer has an address", retry=False, drop=True)
        subject, *lines = alert.text
        mail = self._server.compose(_hashed(alert.id), alert.time, [to], subject, lines)
        why = (await self._server.send(mail, [to])).get(to)
        since = self._refused_since.pop(alert.id, time.monotonic())
        if why:
            is_wrong = why.is_permanent and not why.is_policy
            if not (drop := is_wrong or time.monotonic() - since > _OWNER_RETRIED_FOR):
                self._refused_since[alert.id] = since
            raise DeliveryError(f"the mail server refused {to} ({why})", retry=False, drop=drop)


def _hashed(*names: str) -> str:
    return hashlib.sha256("\0".join(names).encode(errors="replace")).hexdigest()[:32]
