from typing import Literal

from fabwatch.actuators.base import ActuatorSettings


class UfmActuatorSettings(ActuatorSettings):
    type: Literal["ufm"] = "ufm"  # To be written.
