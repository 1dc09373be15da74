"""Per-port state that grows with the fabric."""

from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from fabwatch.model.arrays import Indices

_Scalar = TypeVar("_Scalar", bound=np.generic)


def column(dtype: type[_Scalar], initial: float, *width: int) -> NDArray[_Scalar]:
    """Declare a column of a `PortArrays`, and the value that a new port starts with."""
    return np.full((1, *width), initial, dtype)


class PortArrays:
    """Subclasses declare their columns as class attributes."""

    def __init__(self, ports: int = 0) -> None:
        self._initial: dict[str, NDArray[Any]] = {
            name: value for name, value in vars(type(self)).items() if isinstance(value, np.ndarray)
        }
        self.size = ports
        for name, initial in self._initial.items():
            setattr(self, name, initial.repeat(ports, axis=0))

    def fit(self, ports: int) -> None:
        if ports > self.size:
            for name, initial in self._initial.items():
                added = initial.repeat(ports - self.size, axis=0)
                setattr(self, name, np.concatenate([getattr(self, name), added]))
            self.size = ports

    def forget(self, ports: Indices) -> None:
        if ports.size:
            for name, initial in self._initial.items():
                getattr(self, name)[ports] = initial
