"""Chooses the web proxy for a receiver.

aiohttp's `trust_env` would also send the passwords in `~/.netrc`, and proxy the cluster's hosts.
"""

from contextlib import suppress
from ipaddress import ip_address, ip_network
from urllib.request import getproxies, proxy_bypass

from yarl import URL

from fabwatch.util.errors import InputError
from fabwatch.util.net import parse_url

_LOCAL = ("127.0.0.0/8", "10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "::1/128", "fc00::/7")


def proxy_for(url: URL, setting: str | None) -> URL | None:
    if setting == "none":
        return None
    if setting:
        if proxy := _parse(setting):
            return proxy
        raise InputError('proxy must be an address such as http://HOST:PORT, or "none"')
    host = url.host or ""
    if _is_local(host) or proxy_bypass(f"{host}:{url.port}"):
        return None
    return _parse(getproxies().get(url.scheme, ""))


def _parse(text: str) -> URL | None:
    text = text if "://" in text else f"http://{text}"
    with suppress(ValueError):
        return URL(text) if parse_url(text) else None
    return None


def _is_local(host: str) -> bool:
    try:
        return any(ip_address(host) in ip_network(each) for each in _LOCAL)
    except ValueError:
        return "." not in host or host.endswith(".localhost")
