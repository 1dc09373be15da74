"""The base class of the detectors."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

from fabwatch.engine.common.port_arrays import Part
from fabwatch.engine.step import Step
from fabwatch.model.finding import Finding


class Detector(Part, ABC):
    """Looks for one kind of fault. `Part` says how to keep state across restarts."""

    @abstractmethod
    def update(self, step: Step) -> Iterable[Finding]:
        """Return the faults that show in this step."""
