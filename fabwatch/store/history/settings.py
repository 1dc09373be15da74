"""The config's `[history]` section."""

import re
from typing import Annotated

from pydantic import BeforeValidator

from fabwatch.model.settings import Duration, Period, Settings
from fabwatch.util.units import DAY, HOUR

_SIZE = re.compile(r"(\d{1,18}(?:\.\d+)?) ?(?:([KMGT])(I?)B|B?)")


def _parse_size(value: object) -> int:
    if isinstance(value, int | float | str) and (size := _SIZE.fullmatch(str(value).upper())):
        power = " KMGT".index(size[2] or " ")
        return round(float(size[1]) * float(1024 if size[3] else 1000) ** power)
    raise ValueError(f'expected a size such as "500MB" or "10GiB", or 0 for none, got {value!r}')


class HistorySettings(Settings):
    # Disk space. 0 turns history off.
    budget: Annotated[int, BeforeValidator(_parse_size)] = 10 * 2**30
    # The age at which samples are thinned, if the budget lasts.
    full_resolution: Duration = 72 * HOUR
    keep: Period = 397 * DAY  # The age at which they are dropped. This holds any 13 months.
