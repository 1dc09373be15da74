from typing import Literal

from fabwatch.actuators.base import ActuatorSettings


class EmulatorActuatorSettings(ActuatorSettings):
    type: Literal["emulator"] = "emulator"  # To be written.
