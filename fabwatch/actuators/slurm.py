from typing import Literal

from fabwatch.actuators.base import ActuatorSettings


class SlurmActuatorSettings(ActuatorSettings):
    type: Literal["slurm"] = "slurm"  # To be written.
