"""Saves and loads the state that outlives a restart. One `sync_state` method does both.

Names given here, the fields of the records, and the columns of `PortArrays` are a stored format.
What was not stored keeps its starting value, so adding is safe. Renaming needs a migration,
in `store/migrations.py`.
"""

import json
from collections.abc import Callable, Collection, MutableMapping
from functools import cache
from itertools import islice
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import ConfigDict, TypeAdapter

_Value = TypeVar("_Value")
_Key = TypeVar("_Key")
_Scalar = TypeVar("_Scalar", bound=np.generic)

Arrays = dict[str, NDArray[Any]]
Cache = dict[str, tuple[object, NDArray[np.uint8]]]

_CHUNK = 50  # Items. Other threads can run only between chunks.


class Checkpointable(Protocol):
    def sync_state(self, codec: "StateCodec") -> None: ...


_Part = TypeVar("_Part", bound=Checkpointable)


class StateCodec:
    """Moves values to or from a checkpoint's named arrays.

    When saving, each method returns the value that it is given. When loading, it returns the stored
    one. `crashed` says that the daemon may have run on after it saved this checkpoint.
    """

    def __init__(
        self,
        arrays: MutableMapping[str, NDArray[Any]],
        loading: bool,
        cache: Cache | None = None,
        at: str = "",
        crashed: bool = False,
    ):
        self.crashed = crashed
        self._arrays, self.loading, self._at = arrays, loading, at
        self._cache = {} if cache is None else cache

    def within(self, name: str) -> "StateCodec":
        return StateCodec(
            self._arrays, self.loading, self._cache, f"{self._at}{name}/", self.crashed
        )

    def array(self, name: str, current: NDArray[_Scalar]) -> NDArray[_Scalar]:
        if self.loading:
            return self._arrays.get(self._at + name, current).astype(current.dtype, copy=False)
        self._arrays[self._at + name] = current
        return current

    def value(self, name: str, kind: Any, current: _Value) -> _Value:
        """Sync a value as JSON. Its type, `kind`, may use dataclasses, named tuples and enums."""
        name = f"{self._at}{name}.json"
        if not self.loading:
            self._arrays[name] = np.frombuffer(encode(kind, current).encode(), np.uint8)
        elif name in self._arrays:
            current = decode(kind, self._arrays[name].tobytes())
        return current

    def rows(
        self, name: str, kind: Any, current: Collection[_Value], frozen: object = None
    ) -> Collection[_Value]:
        """Sync a long list. Its encoding is reused for as long as `frozen` is the same object."""
        name = f"{self._at}{name}.json"
        if self.loading:
            stored = self._arrays.get(name)
            lines = [] if stored is None else stored.tobytes().splitlines()
            return current if stored is None else [x for y in lines for x in decode(list[kind], y)]
        made_of, text = self._cache.get(name, (None, None))
        if frozen is None or frozen is not made_of or text is None:
            rows = iter(list(current))
            chunks = iter(lambda: list(islice(rows, _CHUNK)), [])
            text = np.frombuffer(
                "\n".join(encode(list[kind], x) for x in chunks).encode(), np.uint8
            )
            if frozen is not None:
                self._cache[name] = frozen, text
        self._arrays[name] = text
        return current

    def pairs(
        self, name: str, key: Any, kind: Any, current: dict[_Key, _Value], frozen: bool = False
    ) -> dict[_Key, _Value]:
        """Sync a mapping that is long, or whose keys JSON cannot hold."""
        rows = self.rows(name, tuple[key, kind], current.items(), current if frozen else None)
        return dict(rows) if self.loading else current

    def parts(
        self, name: str, key: Any, current: dict[_Key, _Part], make: Callable[[_Key], _Part]
    ) -> None:
        """Sync a mapping of objects that sync themselves. `make` creates each loaded one."""
        for each in self.value(name, list[key], list(current)):
            if self.loading:
                current[each] = make(each)
            current[each].sync_state(self.within(f"{name}/{each}"))


def encode(kind: Any, value: object) -> str:
    plain = _adapter(kind).dump_python([value], warnings=False)[0]
    return json.dumps(plain, separators=(",", ":"), default=_plain)


def decode(kind: Any, text: str | bytes) -> Any:
    return _adapter(kind).validate_python([json.loads(text)])[0]


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(list[kind], config=ConfigDict(allow_inf_nan=True))


def _plain(value: Any) -> object:
    return value.item() if isinstance(value, np.generic) else sorted(value)
