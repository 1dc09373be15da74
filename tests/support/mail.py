"""A real SMTP server on loopback."""

import asyncio
import email
import email.policy
import ssl
from contextlib import asynccontextmanager

from aiosmtpd.smtp import SMTP, AuthResult

from tests.support.gnmi import certificates

PASSWORD = "secret pass-word"


class Mailbox:
    """`refusals` has the replies to recipients, and under "DATA" the one to a message."""

    def __init__(self):
        self.mails, self.refusals, self.attempts, self.keys = [], {}, [], {}

    def to(self, address):
        return [mail for mail in self.mails if address in mail.recipients]

    async def handle_RCPT(self, server, session, envelope, address, options):
        self.attempts.append(address)
        if address not in self.refusals:
            envelope.rcpt_tos.append(address)
        return self.refusals.get(address, "250 OK")

    async def handle_DATA(self, server, session, envelope):
        self.last = mail = email.message_from_bytes(envelope.content, policy=email.policy.default)
        mail.recipients = envelope.rcpt_tos
        if "DATA" not in self.refusals:
            self.mails.append(mail)
        return self.refusals.get("DATA", "250 OK")


def _login(server, session, envelope, mechanism, given):
    is_right = (given.login, given.password) == (b"fabwatch", PASSWORD.encode())
    echo = None if is_right else f"535 {given.password.decode()} is wrong"
    return AuthResult(success=is_right, handled=False, message=echo)


@asynccontextmanager
async def mail_server(folder, security=None):
    """`security` is "starttls" or "tls", and brings a login. `keys` is a config that fits."""
    box, options, context = Mailbox(), {"hostname": "mail.example.org"}, None
    box.keys = {"type": "email", "sender": "fabwatch@example.org", "starttls": bool(security)}
    if security:
        files, context = certificates(folder), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(files.server, files.server_key)
        (password := folder / "smtp.password").write_text(f"{PASSWORD}\n")
        box.keys |= {
            "ca_file": str(files.ca),
            "username": "fabwatch",
            "password_file": str(password),
        }
        options |= {"authenticator": _login, "auth_require_tls": security == "starttls"}
    if security == "starttls":
        options |= {"tls_context": context, "require_starttls": True, "auth_required": True}
    server = await asyncio.get_running_loop().create_server(
        lambda: SMTP(box, **options), "127.0.0.1", ssl=context if security == "tls" else None
    )
    scheme = "smtps" if security == "tls" else "smtp"
    box.keys["url"] = f"{scheme}://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    try:
        yield box
    finally:
        server.close()
