route:
  receiver: on-call
  # An incident keeps its key even when its kind or severity changes.
  group_by: [alertname, fabric, key]

receivers:
  # It sends nothing until you add to it, for example a slack_configs or pagerduty_configs.
  - name: on-call

inhibit_rules:
  # The daemon raises an incident for these too.
  - source_matchers: ['alertname=~"FabwatchSourceDown|FabwatchStateUnwritable"']
    target_matchers: ['alertname="FabwatchIncident"', 'kind="source_down"']
    equal: [fabric, source]
  - source_matchers: ['alertname="FabwatchUnwatched"']
    target_matchers: ['alertname="FabwatchDown"']
    equal: [fabric]
  - source_matchers: ['alertname="FabwatchNoSubnetManager"']
    target_matchers: ['alertname="FabwatchIncident"', 'kind="subnet_manager"']
    equal: [fabric]
