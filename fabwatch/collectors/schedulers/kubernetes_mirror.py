"""Keeps copies of the Kubernetes API's lists up to date, at little cost to the server."""

import asyncio
import time
from collections.abc import Sequence
from functools import partial
from http import HTTPStatus
from typing import Generic, TypeVar

from fabwatch.collectors.base import Periodic
from fabwatch.collectors.http import StatusError
from fabwatch.collectors.schedulers.kubernetes_api import KubernetesApi
from fabwatch.formats.schedulers.kubernetes_lists import Key, Kind, Page, parse_events, parse_list
from fabwatch.util.errors import FabwatchError, ParseError, SourceError
from fabwatch.util.tasks import DaemonThreadExecutor
from fabwatch.util.units import MINUTE

_GONE = 410  # The list that a page belongs to has been compacted away.
_ATTEMPTS = 3
# The server sends the changes since a version, and ends the watch after a second.
_WATCH = {"watch": "true", "timeoutSeconds": "1", "allowWatchBookmarks": "true"}
_WATCH_TIMEOUT = 10
_BACKLOG = 100  # A watch with this many changes may have ended before it sent them all.
_LIST_EVERY = 10 * MINUTE  # A watch stays silent if the cluster was restored from a backup.

_Item = TypeVar("_Item")


class Mirror(Generic[_Item]):
    """A copy of one list. It is read whole now and then, and in between only its changes are."""

    def __init__(
        self, api: KubernetesApi, groups: Sequence[str], path: str, kind: Kind[_Item], limit: int
    ) -> None:
        self._api, self._groups, self._path, self._kind = api, groups, path, kind
        self._limit, self._parser = limit, DaemonThreadExecutor()
        self._group, self._version = groups[0], ""
        self._timer = Periodic(time.monotonic, _LIST_EVERY)
        self.items: dict[Key, _Item] = {}
        self.may_watch = True

    async def refresh(self) -> None:
        if self._timer.is_due() or not (self.may_watch and self._version and await self._watch()):
            is_due, pages = self._timer.is_due(), await self._list()
            self.items = {}
            for page in pages:
                self._apply(page)
            if is_due:
                self._timer.restart()
                self.may_watch = True

    def _apply(self, page: Page[_Item]) -> None:
        for key, item in page.items.items():
            if item is None:
                self.items.pop(key, None)
            else:
                self.items[key] = item
        self._version = page.version or self._version

    async def _watch(self) -> bool:
        """Apply the changes since the last reading, and return whether that was all of them."""
        try:
            async with asyncio.timeout(_WATCH_TIMEOUT):
                for _ in range(_ATTEMPTS):
                    query = _WATCH | {"resourceVersion": self._version}
                    body = await self._api.get(f"{self._group}/{self._path}", query)
                    self._apply(await self._parser.call(partial(parse_events, body, self._kind)))
                    if body.count(b"\n") < _BACKLOG:
                        return True
        except StatusError as error:
            if (
                error.status == HTTPStatus.TOO_MANY_REQUESTS
            ):  # A whole list would only add to the load.
                raise
            self.may_watch = error.status != HTTPStatus.FORBIDDEN
        except (SourceError, ParseError, TimeoutError):
            pass  # The list that follows reports whatever is really wrong.
        self._version = ""
        return False

    async def _list(self) -> list[Page[_Item]]:
        for group in dict.fromkeys((self._group, *self._groups)):
            try:
                pages = await self._pages(group)
            except StatusError as error:
                failure = error
                if error.status != HTTPStatus.NOT_FOUND:
                    break
            else:
                self._group = group
                return pages
        raise SourceError(f"listing {self._path}: {failure}")

    async def _pages(self, group: str) -> list[Page[_Item]]:
        pages: list[Page[_Item]] = []
        expiries = 0
        while not pages or pages[-1].next:
            query = {"limit": str(self._limit)} | ({"continue": pages[-1].next} if pages else {})
            try:
                body = await self._api.get(f"{group}/{self._path}", query)
            except StatusError as error:
                if error.status != _GONE:
                    raise
                pages, expiries = [], expiries + 1
                if expiries < _ATTEMPTS:
                    continue
                message = f"the list of {self._path} keeps expiring while it is read"
                raise SourceError(f"{message}; raise page_size") from None
            pages.append(await self._parser.call(partial(parse_list, body, self._kind)))
            if pages[-1].next == query.get("continue"):
                message = f"the list of {self._path} repeats a page"
                raise SourceError(f"{message}; does a proxy drop queries?")
        return pages


async def refresh_all(mirrors: Sequence[Mirror[_Item]]) -> FabwatchError | None:
    """Refresh them all at once, and return the first failure."""

    async def attempt(mirror: Mirror[_Item]) -> FabwatchError | None:
        try:
            await mirror.refresh()
        except FabwatchError as error:
            return error
        return None

    return next(filter(None, await asyncio.gather(*map(attempt, mirrors))), None)


def merged(mirrors: Sequence[Mirror[_Item]]) -> dict[Key, _Item]:
    return {key: item for mirror in mirrors for key, item in mirror.items.items()}
