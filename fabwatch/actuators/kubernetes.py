from typing import Literal

from fabwatch.actuators.base import ActuatorSettings


class KubernetesActuatorSettings(ActuatorSettings):
    type: Literal["kubernetes"] = "kubernetes"  # To be written.
