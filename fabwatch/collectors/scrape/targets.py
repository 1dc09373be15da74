"""Lists the exporters to scrape, from the config and from a file_sd file."""

from collections.abc import Sequence
from pathlib import Path

from fabwatch.formats.prometheus.file_sd import parse_file_sd
from fabwatch.formats.targets import Target, host_of, parse_targets
from fabwatch.runtime.files import Version, naming, read_text, version_of
from fabwatch.util.errors import InputError
from fabwatch.util.hostnames import matches_any

_NODE_EXPORTER = 9100


class Targets:
    def __init__(self, listed: Sequence[str], file: Path | None, exclude: tuple[str, ...]) -> None:
        self._listed = [each for text in listed for each in parse_targets(text, _NODE_EXPORTER)]
        self._file, self._exclude = file, exclude
        self._version: Version | None = None
        self._current = self._kept([])
        self.problem: str | None = None

    def current(self) -> list[Target]:
        """Return the targets. If the file is missing or half written, the last ones are kept."""
        if self._file:
            try:
                self._reread(self._file)
                self.problem = None
            except InputError as error:
                self.problem = str(error)
        return self._current

    def _reread(self, file: Path) -> None:
        if (version := version_of(file)) != self._version:
            if not (text := read_text(file)).strip():
                raise InputError(f"{file}: it is empty; for no targets, write []")
            with naming(file):
                self._current = self._kept(parse_file_sd(text, _NODE_EXPORTER))
            self._version = version

    def _kept(self, found: list[Target]) -> list[Target]:
        return [
            target
            for target in dict.fromkeys((*self._listed, *found))
            if not matches_any(self._exclude, target.host, host_of(str(target)), str(target))
        ]
