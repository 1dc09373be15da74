"""URL checks, TLS contexts and error texts for every network client. No text quotes an address."""

import os
import ssl
from contextlib import suppress
from pathlib import Path
from urllib.parse import SplitResult, urlsplit

from fabwatch.util.errors import InputError

_STATUS_HINTS = {
    **dict.fromkeys((301, 302, 303, 307, 308), ": give the address that it redirects to"),
    401: ": check the credentials",
    403: ": check the credentials, and what they are allowed to do",
    **dict.fromkeys((404, 410), ": check the address"),
    407: ": check the proxy's credentials",
}


def parse_url(text: str, schemes: tuple[str, ...] = ("http", "https")) -> SplitResult | None:
    """Split a URL. Return None unless it has one of the schemes, a host and a usable port."""
    with suppress(ValueError):
        url = urlsplit(text)
        if url.scheme in schemes and url.hostname and url.port != 0:
            url.hostname.encode("idna")
            return url
    return None


def tls_context(
    ca_file: Path | None, cert_file: Path | None = None, key_file: Path | None = None
) -> ssl.SSLContext:
    """Make a client's context that trusts `ca_file`, or else the system's certificates."""
    loading = f"ca_file {ca_file}"
    try:
        context = ssl.create_default_context(cafile=ca_file)
        if cert_file:
            loading = f"cert_file {cert_file} and its key"
            # With no password at all, OpenSSL would ask for one on the terminal.
            context.load_cert_chain(cert_file, key_file, password="")
    except ssl.SSLError:
        raise InputError(f"cannot load {loading}: expected unencrypted PEM") from None
    except OSError as error:
        raise InputError(f"cannot load {loading}: {error.strerror}") from None
    return context


def explain_status(server: str, status: int) -> str:
    return f"{server} answered HTTP {status}{_STATUS_HINTS.get(status, '')}"


def explain_error(
    error: BaseException, trust_hint: str = "check ca_file", tls_hint: str = "check the port"
) -> str:
    """Say why a connection failed. A library's own text may quote a URL and its password."""
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted, or is for another name; {trust_hint}"
    if isinstance(error, ssl.SSLError):
        return f"the TLS handshake failed; {tls_hint}"
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno) if error.errno > 0 else "its name does not resolve"
    return type(error).__name__
