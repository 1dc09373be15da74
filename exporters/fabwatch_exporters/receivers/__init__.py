"""Alert receivers: chat, paging, Alertmanager, webhooks and MQTT."""
