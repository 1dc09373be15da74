"""The config file's schema. To add a source or receiver, add its settings class to a union."""

import itertools
import socket
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, TypeVar

from pydantic import BeforeValidator, Field

from fabwatch.actuators.base import Actuator, ActuatorContext
from fabwatch.actuators.emulator import EmulatorActuatorSettings
from fabwatch.actuators.gnmi import GnmiActuatorSettings
from fabwatch.actuators.infiniband import InfinibandActuatorSettings
from fabwatch.actuators.kubernetes import KubernetesActuatorSettings
from fabwatch.actuators.slurm import SlurmActuatorSettings
from fabwatch.actuators.ufm import UfmActuatorSettings
from fabwatch.collectors.agents.collector import AgentsSettings
from fabwatch.collectors.base import CollectorContext, Source
from fabwatch.collectors.emulator import EmulatorSettings
from fabwatch.collectors.ethernet.ethtool import EthtoolSettings
from fabwatch.collectors.gnmi.collector import GnmiSettings
from fabwatch.collectors.http import HttpUrl
from fabwatch.collectors.infiniband.collector import InfinibandSettings
from fabwatch.collectors.log.collector import LogSettings
from fabwatch.collectors.mlxlink.collector import MlxlinkSettings
from fabwatch.collectors.nvlink.collector import NvlinkSettings
from fabwatch.collectors.pace import PrometheusPaceSettings
from fabwatch.collectors.pace_file import PaceFileSettings
from fabwatch.collectors.schedulers.jobs_file import JobsFileSettings
from fabwatch.collectors.schedulers.kubernetes import KubernetesSettings
from fabwatch.collectors.schedulers.slurm import SlurmSettings
from fabwatch.collectors.scrape.collector import ScrapeSettings
from fabwatch.collectors.sysfs import SysfsSettings
from fabwatch.collectors.ufm import UfmSettings
from fabwatch.config.fabric import FabricConfig
from fabwatch.formats.hostlist import parse_patterns, parse_racks
from fabwatch.formats.settings_file import parse_toml, validate
from fabwatch.model.action_settings import ActionsSettings
from fabwatch.model.address import DEFAULT_ADDRESS, Address, parse_address
from fabwatch.model.settings import ConfigPath, Duration, Period
from fabwatch.mqtt.settings import PublishSettings
from fabwatch.runtime.files import Warn, load_hosts, log_warning, naming, read_text
from fabwatch.store.history.settings import HistorySettings
from fabwatch.util.errors import InputError
from fabwatch.web.access import AccessSettings
from fabwatch_exporters.metrics.exposition import MetricsSettings
from fabwatch_exporters.receivers.alertmanager import AlertmanagerSettings
from fabwatch_exporters.receivers.automation import MqttReceiverSettings, WebhookSettings
from fabwatch_exporters.receivers.base import Receiver, ReceiverSettings
from fabwatch_exporters.receivers.chat import (
    DiscordSettings,
    MattermostSettings,
    SlackSettings,
    TeamsSettings,
)
from fabwatch_exporters.receivers.mail import EmailSettings
from fabwatch_exporters.receivers.pagerduty import PagerDutySettings

AnyCollector = (
    InfinibandSettings
    | SysfsSettings
    | EthtoolSettings
    | MlxlinkSettings
    | UfmSettings
    | NvlinkSettings
    | GnmiSettings
    | ScrapeSettings
    | LogSettings
    | AgentsSettings
    | EmulatorSettings
)
AnyScheduler = SlurmSettings | KubernetesSettings | JobsFileSettings
AnyPace = PrometheusPaceSettings | PaceFileSettings

AnyReceiver = (
    WebhookSettings
    | SlackSettings
    | TeamsSettings
    | DiscordSettings
    | MattermostSettings
    | PagerDutySettings
    | AlertmanagerSettings
    | MqttReceiverSettings
    | EmailSettings
)

AnyActuator = (
    InfinibandActuatorSettings
    | UfmActuatorSettings
    | GnmiActuatorSettings
    | SlurmActuatorSettings
    | KubernetesActuatorSettings
    | EmulatorActuatorSettings
)

_Section = TypeVar(
    "_Section", bound=AnyCollector | AnyScheduler | AnyPace | AnyReceiver | AnyActuator
)


class Config(FabricConfig):
    # The address of the page and the API. `--listen` overrides it, and port 0 picks a free port.
    listen: Annotated[Address, BeforeValidator(parse_address)] = DEFAULT_ADDRESS
    external_url: HttpUrl | None = None  # The page's address, for the links in alerts.
    access: AccessSettings = AccessSettings()  # Users, tokens and TLS.
    history: HistorySettings = HistorySettings()  # Each port's past values, for charts.
    state_dir: ConfigPath | None = None  # The folder for state, history and the token.
    interval: Period = Field(default=10.0, ge=0.1)  # The time between two sweeps.
    suspect_interval: Duration = 1.0  # The time between two reads of a suspect link. 0 is never.
    # A source of ports' counters and cabling.
    collector: tuple[Annotated[AnyCollector, Field(discriminator="type")], ...] = ()
    # A source of which jobs run on which hosts.
    scheduler: tuple[Annotated[AnyScheduler, Field(discriminator="type")], ...] = ()
    # A source of how fast jobs run.
    pace: tuple[Annotated[AnyPace, Field(discriminator="type")], ...] = ()
    # A receiver of alerts.
    notify: tuple[Annotated[AnyReceiver, Field(discriminator="type")], ...] = ()
    # A way to take links or hosts out of service. With none, fabwatch changes nothing.
    actuator: tuple[Annotated[AnyActuator, Field(discriminator="type")], ...] = ()
    actions: ActionsSettings = ActionsSettings()  # What is automatic, and the limits on actions.
    agent: PublishSettings | None = None  # Where `fabwatch agent` publishes.
    metrics: MetricsSettings = MetricsSettings()  # What `/metrics` holds.

    def jobs_tables(self) -> list[Path]:
        return [each.path for each in self.scheduler if each.type == "file"]

    def pace_tables(self) -> list[Path]:
        return [each.path for each in self.pace if each.type == "file"]

    def receivers(self) -> dict[str, tuple[ReceiverSettings, Receiver]]:
        built: dict[str, tuple[ReceiverSettings, Receiver]] = {}
        for number, (name, each) in enumerate(named(self.notify), 1):
            try:
                for patterns in (each.nodes, each.exclude_nodes):
                    parse_patterns(patterns)
                parse_racks(each.racks)
                built |= {queue: (each, x) for queue, x in each.build_all(name).items()}
            except InputError as error:
                raise InputError(f"notify[{number}]: {error}") from None
        is_primary = self.actions.is_primary(socket.gethostname())
        return {name: x for name, x in built.items() if is_primary or not x[1].is_for_owners}

    def actuators(self, sources: Sequence[Source[object]]) -> dict[str, Actuator]:
        context = ActuatorContext((*self.collector, *self.scheduler), sources)
        built: dict[str, Actuator] = {}
        for number, (name, each) in enumerate(named(self.actuator), 1):
            try:
                if name != (each.name or each.type):  # Its number would change with their order.
                    raise InputError("the record of actions needs a `name` that no other one has")
                built[name] = each.build(context)
            except InputError as error:
                raise InputError(f"actuator[{number}]: {error}") from None
            built[name].timeout = each.timeout
        return built

    def context(self, clock: Callable[[], float], warn: Warn = log_warning) -> CollectorContext:
        hosts = load_hosts(self.hosts, warn) if self.hosts else {}
        return CollectorContext(
            clock, self.interval, hosts, self.host_pattern, log_shapes=self.log_shape
        )


def load_config(path: Path | None) -> Config:
    if path is None:
        return Config()
    with naming(path):
        return validate(Config, parse_toml(read_text(path)), path.parent)


def named(sections: Sequence[_Section]) -> Iterator[tuple[str, _Section]]:
    """Give each section a unique name: its `name` or else its type, with a number if repeated."""
    taken = set()
    for section in sections:
        stem = section.name or section.type
        names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
        name = next(each for each in names if each not in taken)
        taken.add(name)
        yield name, section
