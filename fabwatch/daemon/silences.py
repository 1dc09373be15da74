"""Keeps the silences: adds and ends them, and makes each schedule's next occurrence."""

from dataclasses import replace

from fabwatch.daemon.clock import redate_silence
from fabwatch.model.controls import Silence, WindowReport
from fabwatch.store.checkpoint import ClockChange
from fabwatch.store.records import Records
from fabwatch.util.errors import InputError, NotFoundError
from fabwatch.util.units import DAY

_ENDED_LISTED_FOR = 7 * DAY


class SilenceList:
    """Every change is queued for the database, and commits with the next step."""

    def __init__(self, records: Records) -> None:
        self._records, self._last_id = records, records.last_id("silences")
        self.by_id: dict[int, Silence] = {}

    def restore(self, now: float, change: ClockChange | None) -> None:
        earliest = min(now, change.was) if change else now
        stored = {x.id: x for x in self._records.silences(earliest - _ENDED_LISTED_FOR)}
        self.by_id = dict(sorted((stored | self.by_id).items()))  # A full disk may lack the latest.
        for silence in list(self.by_id.values()):
            if change and (moved := redate_silence(silence, now, change)) != silence:
                self._put(moved)

    def add(self, now: float, silence: Silence) -> Silence:
        """Add a silence. A request that is sent again takes the place of its first try."""
        if request := silence.request:
            tries = [x for x in self.by_id.values() if x.request and x.request[0] == request[0]]
            if tries and tries[-1].request == request:
                return tries[-1]
            if tries:
                self.end(now, tries[-1].id, silence.remark.by)
        return self._add(now, silence)

    def end(self, now: float, number: int, by: str | None, skip: bool = False) -> Silence:
        """End a silence with its schedule or, with `skip`, only this occurrence."""
        if not (silence := self.by_id.get(number)):
            # A schedule outlives the listing of its first occurrence, and keeps that number.
            silence = next((x for x in self.by_id.values() if x.series == number), None)
            if skip or not silence:
                raise NotFoundError(f"there is no silence {number}")
        if silence.series and not skip:
            silence = [x for x in self.by_id.values() if x.series == silence.series][-1]
        elif skip and not silence.every:
            raise InputError(f"silence {number} does not recur; end it instead")
        elif skip and now >= silence.ends:
            raise InputError(f"occurrence {number} has ended; give the number of the next")
        if now < silence.ends:
            self._records.event_log.silence_ended(now, silence, by)
        resumes = silence.resumes if skip else None
        return self._put(replace(silence, ends=min(silence.ends, now), resumes=resumes))

    def advance(self, now: float) -> None:
        """Make the occurrences that are due, and forget what ended long ago."""
        oldest = now - _ENDED_LISTED_FOR
        for silence in list(self.by_id.values()):
            while silence.resumes is not None and silence.ends <= now:
                # A window that passed while the daemon was stopped is still owed a report.
                earliest = oldest if silence.maintenance else now
                coming = silence.occurrence_from(max(silence.resumes, earliest))
                silence = self._put(replace(silence, resumes=None))
                if coming:  # Only a window needs a new number, for its report.
                    silence = self._add(now, coming) if coming.maintenance else self._put(coming)
        self.by_id = {number: each for number, each in self.by_id.items() if each.ends > oldest}

    def attach(self, report: WindowReport) -> Silence | None:
        """Store a report on its window and return that, unless it got one before a crash."""
        window = self.by_id.get(report.silence)
        return self._put(replace(window, report=report)) if window and not window.report else None

    def _add(self, now: float, silence: Silence) -> Silence:
        self._last_id += 1
        series = silence.series or (self._last_id if silence.every else None)
        silence = replace(silence, id=self._last_id, series=series)
        self._records.event_log.silence_added(now, silence)
        return self._put(silence)

    def _put(self, silence: Silence) -> Silence:
        self.by_id[silence.id] = silence
        self._records.put_silence(silence)
        return silence
