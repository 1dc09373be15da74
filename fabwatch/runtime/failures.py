"""Keeps an exception in one part of the daemon, or from one input, from stopping the rest."""

import logging
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from fabwatch.model.batch import Batch
from fabwatch.model.snapshot import Inputs

COMMANDS = "applying a command"
# Each optional input, and the values that a step gets in its place.
_INPUTS: Mapping[str, Mapping[str, Any]] = {
    "reading the plan": {"plan": None},
    "reading jobs": {"jobs": None, "paces": ()},
    "reading routes": {"routes": None},
    "reading the watch list": {"outliers": ()},
    "applying silences": {"silences": ()},
    "applying actions": {"actions": ()},
    COMMANDS: {"commands": ()},
}
_BACKOFF = 20  # After trials, wait this many times as long as they took.

Trial = Callable[[Sequence[Batch], Inputs], object]  # Steps a copy of the engine.

log = logging.getLogger(__name__)


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".partition("\n")[0][:200].removesuffix(": ")


class Failures:
    """Catches the exceptions of named parts of the daemon, and remembers them for reporting."""

    def __init__(self) -> None:
        self._recent: dict[str, str] = {}
        self._logged: set[tuple[str, type]] = set()

    @contextmanager
    def catch(self, part: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.add(part, error)

    def add(self, part: str, error: Exception) -> None:
        """Record a failure. One that repeats has its traceback logged only once."""
        self._recent[part] = describe(error)
        if (part, type(error)) not in self._logged:
            self._logged.add((part, type(error)))
            log.error("%s failed; the rest goes on", part, exc_info=error)

    def pop_recent(self) -> dict[str, str]:
        """Return and forget the error of each part that has raised since the last call."""
        recent, self._recent = self._recent, {}
        return recent


class InputFilter:
    """Finds which sources and inputs make a step raise, and leaves them out while they do."""

    def __init__(self) -> None:
        self.skipped: dict[str, str] = {}
        self._retry_at = 0.0

    @property
    def retry_due(self) -> bool:
        return bool(self.skipped) and time.monotonic() >= self._retry_at

    def apply(self, batches: Sequence[Batch], inputs: Inputs) -> tuple[Sequence[Batch], Inputs]:
        batches, inputs = _without(self.skipped, batches, inputs)
        return batches, replace(inputs, failures={**inputs.failures, **self.skipped})

    def forget(self, batch: Batch) -> None:
        """Stop reporting a source that will give no other batch."""
        self.skipped.pop(_part(batch), None)

    def search(self, trial: Trial, batches: Sequence[Batch], inputs: Inputs) -> bool:
        """Find the inputs that made a step raise. Return False if it raises with none."""
        parts = [*_INPUTS, *dict.fromkeys(map(_part, batches))]
        if _error(trial, *_without(parts, batches, inputs)):
            return False
        self.skipped |= dict.fromkeys(parts, "")
        self.retry(trial, batches, inputs)
        return True

    def retry(self, trial: Trial, batches: Sequence[Batch], inputs: Inputs) -> None:
        began, sources = time.monotonic(), set(map(_part, batches))
        for part in [each for each in self.skipped if each in _INPUTS or each in sources]:
            if error := _error(trial, *_without(self.skipped.keys() - {part}, batches, inputs)):
                self.skipped[part] = error
            else:
                del self.skipped[part]
        self._retry_at = time.monotonic() + _BACKOFF * (time.monotonic() - began)


def _part(batch: Batch) -> str:
    return f"reading source {batch.source.name}"


def _without(
    parts: Collection[str], batches: Sequence[Batch], inputs: Inputs
) -> tuple[Sequence[Batch], Inputs]:
    blanks = {name: x for part in parts for name, x in _INPUTS.get(part, {}).items()}
    return [each for each in batches if _part(each) not in parts], replace(inputs, **blanks)


def _error(trial: Trial, batches: Sequence[Batch], inputs: Inputs) -> str | None:
    try:
        trial(batches, inputs)
    except MemoryError:  # This is not the input's fault.
        raise
    except Exception as error:
        return describe(error)
    return None
