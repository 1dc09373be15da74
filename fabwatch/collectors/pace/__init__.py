"""Where measurements of how fast jobs run come from."""

from typing import Annotated

from pydantic import Field

from fabwatch.collectors.pace.pace_file import PaceFileSettings
from fabwatch.collectors.pace.prometheus import PrometheusPaceSettings

AnyPace = Annotated[PrometheusPaceSettings | PaceFileSettings, Field(discriminator="type")]
