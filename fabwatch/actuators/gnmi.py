from typing import Literal

from fabwatch.actuators.base import ActuatorSettings


class GnmiActuatorSettings(ActuatorSettings):
    type: Literal["gnmi"] = "gnmi"  # To be written.
