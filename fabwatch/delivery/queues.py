"""Matches each receiver to its stored queue, however the config's sections move."""

import hashlib
import json
import re
import uuid
from collections import Counter
from collections.abc import Callable, Mapping
from typing import NamedTuple

from pydantic import SecretStr

from fabwatch.model.state_codec import encode
from fabwatch.store.database import Database
from fabwatch_exporters.receivers.base import Receiver, ReceiverSettings

Receivers = Mapping[str, tuple[ReceiverSettings, Receiver]]

_STORED_AS = "\nqueues"
_NUMBER = re.compile(r"-\d+(?=/|$)")


class _Owner(NamedTuple):
    """What a queue's receiver is recognised by."""

    stem: str  # Its name, without the number that its place in the config gives it.
    is_named: bool
    destination: str  # Digests of its settings.
    filters: str
    is_removed: bool = False


class Queues:
    def __init__(self, database: Database) -> None:
        self._database = database
        query = "SELECT severity FROM told WHERE receiver = ?"
        stored = database.records(dict[str, _Owner], query, _STORED_AS)
        self._owners: dict[str, _Owner] = stored[0] if stored else {}

    def assign(self, receivers: Receivers) -> dict[str, str]:
        """Return the key of each receiver's queue, by the receiver's name."""
        owners, free = _owners(receivers), dict(self._owners)
        left, keys = dict(owners), dict[str, str]()

        def match(is_same: Callable[[_Owner, _Owner], bool]) -> None:
            for name, new in list(left.items()):
                if key := next((key for key, old in free.items() if is_same(new, old)), None):
                    keys[name] = key
                    del left[name], free[key]

        def sends_alike(new: _Owner, old: _Owner) -> bool:
            return new.destination == old.destination and not (new.is_named and old.is_named)

        match(lambda new, old: new.is_named and old.is_named and new.stem == old.stem)
        match(lambda new, old: sends_alike(new, old) and new.filters == old.filters)
        match(lambda new, old: sends_alike(new, old) and not old.is_removed)
        # The rest had their addresses corrected, unless some were added or removed as well.
        came = Counter(x.stem for x in left.values())
        went = Counter(x.stem for x in free.values() if not x.is_removed)
        edited = {stem for stem, count in came.items() if went[stem] == count}
        match(lambda new, old: new.stem == old.stem and new.stem in edited and not old.is_removed)
        # A queue with no recorded owner is stored under its receiver's name.
        keys |= {x: f"{x} {uuid.uuid4().hex}" if x in self._owners else x for x in left}
        current = {keys[name]: owner for name, owner in owners.items()}
        current |= {key: owner._replace(is_removed=True) for key, owner in free.items()}
        if current != self._owners:
            self._owners, row = current, {"severity": encode(dict[str, _Owner], current)}
            self._database.write("told", {"receiver": _STORED_AS, "incident": 0}, row)
        return keys


def _owners(receivers: Receivers) -> dict[str, _Owner]:
    owners = {}
    given = Counter((x.name, receiver.is_for_owners) for x, receiver in receivers.values())
    for name, (settings, receiver) in receivers.items():
        is_named = bool(settings.name) and given[settings.name, receiver.is_for_owners] == 1
        keys = {x: value for x, value in settings if x in settings.model_fields_set - {"name"}}
        filters = {x: keys.pop(x) for x in ReceiverSettings.model_fields if x in keys}
        stem = name if is_named else _NUMBER.sub("", name)
        destination = _digest([keys, receiver.is_for_owners])
        owners[name] = _Owner(stem, is_named, destination, _digest(filters))
    return owners


def _digest(settings: object) -> str:
    """Hash slowly, to four bytes: enough to tell receivers apart, but not to find a secret."""
    text = json.dumps(
        settings,
        sort_keys=True,
        default=lambda x: x.get_secret_value() if isinstance(x, SecretStr) else str(x),
    )
    return hashlib.scrypt(text.encode(), salt=b"fabwatch", n=1024, r=8, p=1, dklen=4).hex()
