from typing import Literal

from fabwatch.actuators.base import ActuatorSettings


class InfinibandActuatorSettings(ActuatorSettings):
    type: Literal["infiniband"] = "infiniband"  # To be written.
