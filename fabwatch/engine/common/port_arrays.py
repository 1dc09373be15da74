"""Base classes for the engine's state: parts that are checkpointed, and per-port arrays."""

from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from fabwatch.model.state_codec import StateCodec
from fabwatch.util.arrays import Indices

_Scalar = TypeVar("_Scalar", bound=np.generic)


def column(dtype: type[_Scalar], initial: float, *width: int) -> NDArray[_Scalar]:
    """Declare a column of a `PortArrays`, and the value that a new port starts with."""
    return np.full((1, *width), initial, dtype)


class Part:
    """A piece of the engine that has state.

    List the parts that it holds in `parts`, and they are saved, loaded and erased with it. Extend
    `sync_state` for other state that must survive a restart, and `erase` for other state by port.
    """

    def parts(self) -> Mapping[str, "Part"]:
        """Return the parts that this one holds, by the names that they are stored under."""
        return {}

    def sync_state(self, codec: StateCodec) -> None:
        """Save the state to a checkpoint, or load it from one."""
        for name, part in self.parts().items():
            part.sync_state(codec.within(name))

    def erase(self, ports: Indices) -> None:
        """Drop all state of these port indices, so that new ports can have them."""
        for part in self.parts().values():
            part.erase(ports)


class PortArrays(Part):
    """Arrays with a row for each port. Subclasses declare them as class attributes."""

    def __init__(self, ports: int = 0) -> None:
        self._initial: dict[str, NDArray[Any]] = {
            name: value
            for kind in type(self).__mro__
            for name, value in vars(kind).items()
            if isinstance(value, np.ndarray)
        }
        self.size = ports
        for name, initial in self._initial.items():
            setattr(self, name, initial.repeat(ports, axis=0))

    def fit(self, ports: int) -> None:
        """Grow the arrays to this many ports."""
        if ports > self.size:
            for name, initial in self._initial.items():
                added = initial.repeat(ports - self.size, axis=0)
                setattr(self, name, np.concatenate([getattr(self, name), added]))
            self.size = ports

    def sync_state(self, codec: StateCodec) -> None:
        super().sync_state(codec)
        self.fit(codec.value("size", int, self.size))
        for name in self._initial:
            setattr(self, name, codec.array(name.lstrip("_"), getattr(self, name)))

    def forget(self, ports: Indices) -> None:
        """Reset these ports to their initial values, in place. Some may have no row yet."""
        if ports.size:
            ports = ports[ports < self.size]
            for name, initial in self._initial.items():
                getattr(self, name)[ports] = initial

    def erase(self, ports: Indices) -> None:
        super().erase(ports)
        for name in self._initial:  # Copy first, since a snapshot may hold the old arrays.
            setattr(self, name, getattr(self, name).copy())
        self.forget(ports)
