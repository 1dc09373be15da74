"""Every type of receiver."""

from fabwatch_exporters.receivers.alertmanager import AlertmanagerSettings
from fabwatch_exporters.receivers.discord import DiscordSettings
from fabwatch_exporters.receivers.mattermost import MattermostSettings
from fabwatch_exporters.receivers.mqtt import MqttReceiverSettings
from fabwatch_exporters.receivers.pagerduty import PagerDutySettings
from fabwatch_exporters.receivers.slack import SlackSettings
from fabwatch_exporters.receivers.teams import TeamsSettings
from fabwatch_exporters.receivers.webhook import WebhookSettings

AnyReceiver = (
    WebhookSettings
    | SlackSettings
    | TeamsSettings
    | DiscordSettings
    | MattermostSettings
    | PagerDutySettings
    | AlertmanagerSettings
    | MqttReceiverSettings
)
