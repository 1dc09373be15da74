"""Every type of `[[scheduler]]`."""

from fabwatch.collectors.schedulers.jobs_file import JobsFileSettings
from fabwatch.collectors.schedulers.kubernetes import KubernetesSettings
from fabwatch.collectors.schedulers.slurm import SlurmSettings

AnyScheduler = SlurmSettings | KubernetesSettings | JobsFileSettings
