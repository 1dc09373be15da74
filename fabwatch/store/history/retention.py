"""Which files to merge, downsample or drop next. It does no I/O."""

from collections.abc import Sequence
from typing import NamedTuple

from fabwatch.store.history.columns import GRADES
from fabwatch.store.history.parquet import File
from fabwatch.store.history.settings import HistorySettings
from fabwatch.util.units import DAY, HOUR

_FILL = 0.9  # Of the budget. The rest is room for what is written meanwhile.
_MAX_FILE = 1 / 32  # Of the budget.
_SMALL_FILE = 32 * 1024  # Under this size, a file is mostly footer.
_FIVE_MINUTES_FOR = 30 * DAY
_FILES_PER_AGE = 10  # A file spans at most this share of the time that its grade is kept.
_GROWTH = 4.5  # A file is rewritten only into one this much larger, so a row seldom is...
_LAST_GROWTH = 1.4  # ...or this much, if that one will be complete.
_MAX_INPUTS = 8


class RetentionTask(NamedTuple):
    files: Sequence[File]
    grade: int | None  # Rewrite them as one file of this grade. None: drop them.


def next_task(files: Sequence[File], now: float, settings: HistorySettings) -> RetentionTask | None:
    if expired := [file for file in files if file.end < now - settings.keep]:
        return RetentionTask(expired, None)
    by_age = sorted(files, key=lambda file: file.end)
    by_grade = [[x for x in by_age if x.grade == grade] for grade in range(len(GRADES))]
    full = min(settings.full_resolution, settings.keep)
    ages = full, max(full, _FIVE_MINUTES_FOR), settings.keep, settings.keep
    largest = max(settings.budget * _MAX_FILE, _SMALL_FILE)

    for grade, (alike, age) in enumerate(zip(by_grade, ages, strict=True)):
        if run := _worth_merging(alike, largest, max(age / _FILES_PER_AGE, HOUR)):
            return RetentionTask(run, grade)
    for grade, (alike, age) in enumerate(zip(by_grade, ages, strict=True)):
        if alike and alike[0].end < now - age:
            return RetentionTask(alike[:1], grade + 1)
    sizes = [sum(file.size for file in alike) for alike in by_grade]
    if sum(sizes) > settings.budget * _FILL:
        grade = max(range(len(GRADES)), key=lambda x: sizes[x] / GRADES[x].share)
        return RetentionTask(by_grade[grade][:1], grade + 1 if grade + 1 < len(GRADES) else None)
    return None


def _worth_merging(files: Sequence[File], largest: float, longest: float) -> list[File]:
    for index, first in enumerate(files):
        run, size, growth = [first], first.size, _GROWTH
        for file in files[index + 1 : index + _MAX_INPUTS]:
            if size + file.size > largest or file.end - first.start > longest:
                growth = _LAST_GROWTH
                break
            run.append(file)
            size += file.size
        if size >= growth * first.size:
            return run
    return []
