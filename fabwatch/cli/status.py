"""`fabwatch status`"""

import http.client
import json
import urllib.request
from typing import Annotated, Any

import typer

from fabwatch.cli.options import Json
from fabwatch.cli.terminal import print_json, say, show_incidents
from fabwatch.model.address import DEFAULT_ADDRESS
from fabwatch.model.errors import FabwatchError, InputError
from fabwatch.model.units import plural

_SECONDS = 10
_MOST_SHOWN = 50


def status(
    url: Annotated[str, typer.Option(help="The daemon's address.")] = f"http://{DEFAULT_ADDRESS}",
    as_json: Json = False,
) -> None:
    """Show a running daemon's sources and unresolved incidents, costliest first.

    Example: fabwatch status --url http://mgmt01:10490
    """
    url = (url if "://" in url else f"http://{url}").rstrip("/")
    if not url.startswith(("http://", "https://")):
        raise InputError("--url must start with http:// or https://")
    incidents, sources = _fetch_all(url, "incidents"), _fetch_all(url, "sources")
    links = _fetch(url, "links", "limit=1")["total"]
    if as_json:
        print_json({"links": links, "sources": sources, "incidents": incidents})
        return
    say(f"{plural(len(incidents), 'unresolved incident')} on {plural(links, 'link')}", "bold")
    for source in sources:
        state = "up" if source["up"] else "DOWN" if source["error"] else "starting"
        detail = source["error"] or source["note"]
        say(f"Source {source['name']}: {state}" + (f" ({detail})" if detail else ""))
    show_incidents(incidents[:_MOST_SHOWN])
    if len(incidents) > _MOST_SHOWN:
        say()
        say(f"And {len(incidents) - _MOST_SHOWN:,} more: use --json to see them all.")


def _fetch_all(url: str, name: str) -> list[dict[str, Any]]:
    items, offset = [], 0
    while offset is not None:
        page = _fetch(url, name, f"offset={offset}")
        items += page[name]
        offset = page["next_offset"]
    return items


def _fetch(url: str, name: str, query: str) -> Any:
    # A site's web proxy is for the internet, and cannot reach a management node.
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(f"{url}/api/v1/{name}?{query}", timeout=_SECONDS) as reply:
            page = json.load(reply)
    except OSError as error:
        reason = getattr(error, "reason", error)
        raise FabwatchError(
            f"cannot ask {url}: {getattr(reason, 'strerror', None) or reason};"
            " start the daemon with `fabwatch run`, or give its address with --url"
        ) from None
    except (ValueError, http.client.HTTPException):
        page = None
    if not isinstance(page, dict) or not {name, "total", "next_offset"} <= page.keys():
        raise FabwatchError(f"{url} is not a fabwatch daemon; give its address with --url")
    return page
