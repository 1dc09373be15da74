"""Every type of receiver."""

from fabwatch_exporters.alertmanager import AlertmanagerSettings
from fabwatch_exporters.discord import DiscordSettings
from fabwatch_exporters.mattermost import MattermostSettings
from fabwatch_exporters.mqtt import MqttReceiverSettings
from fabwatch_exporters.pagerduty import PagerDutySettings
from fabwatch_exporters.slack import SlackSettings
from fabwatch_exporters.teams import TeamsSettings
from fabwatch_exporters.webhook import WebhookSettings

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
