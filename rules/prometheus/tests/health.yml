rule_files: [../recording.yml, ../health.yml]
tests:
  - name: a fabric is unwatched only once both of its daemons are gone
    interval: 1m
    input_series:
      - series: 'fabwatch_build_info{job="net",instance="a",fabric="east"}'
        values: 1x4 stale
      - series: 'fabwatch_build_info{job="net",instance="b",fabric="east"}'
        values: 1x19 stale
      - series: 'fabwatch_build_info{job="net",instance="c",fabric="west"}'
        values: 1x60
      - series: 'up{job="net",instance="a"}'
        values: 1x4 0x55
      - series: 'up{job="net",instance="b"}'
        values: 1x19 0x40
      - series: 'up{job="net",instance="printer"}'
        values: 0x60
    alert_rule_test:
      - eval_time: 8m
        alertname: FabwatchDown
        exp_alerts: []
      - eval_time: 15m
        alertname: FabwatchDown
        exp_alerts:
          - exp_labels: {job: net, instance: a, fabric: east, severity: warning}
            exp_annotations:
              summary: fabwatch at a does not answer
              runbook_url: docs/runbook.md#fabwatchdown
      - eval_time: 15m
        alertname: FabwatchUnwatched
        exp_alerts: []
      - eval_time: 26m
        alertname: FabwatchUnwatched
        exp_alerts:
          - exp_labels: {fabric: east, severity: critical}
            exp_annotations:
              summary: No fabwatch daemon is watching east
              runbook_url: docs/runbook.md#fabwatchunwatched

  - name: a daemon that never started
    interval: 1m
    input_series:
      - series: 'up{job="fabwatch",instance="a"}'
        values: 0x10
    alert_rule_test:
      - eval_time: 6m
        alertname: FabwatchDown
        exp_alerts:
          - exp_labels: {job: fabwatch, instance: a, severity: warning}
            exp_annotations:
              summary: fabwatch at a does not answer
              runbook_url: docs/runbook.md#fabwatchdown
      - eval_time: 6m
        alertname: FabwatchUnwatched
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No fabwatch daemon is watching any fabric
              runbook_url: docs/runbook.md#fabwatchunwatched

  - name: an engine that stops, beside one with a long interval
    interval: 1m
    input_series:
      - series: 'fabwatch_build_info{job="net",instance="a",fabric="east"}'
        values: 1x60
      - series: 'fabwatch_build_info{job="net",instance="b",fabric="east"}'
        values: 1x60
      - series: 'fabwatch_step_timestamp_seconds{job="net",instance="a"}'
        values: 0+60x10 600x20
      - series: 'fabwatch_interval_seconds{job="net",instance="a"}'
        values: 10x30
      - series: 'fabwatch_step_timestamp_seconds{job="net",instance="b"}'
        values: 0x9 600x9 1200x10
      - series: 'fabwatch_interval_seconds{job="net",instance="b"}'
        values: 600x30
    alert_rule_test:
      - eval_time: 12m
        alertname: FabwatchStalled
        exp_alerts: []
      - eval_time: 19m
        alertname: FabwatchStalled
        exp_alerts:
          - exp_labels: {job: net, instance: a, fabric: east, severity: critical}
            exp_annotations:
              summary: fabwatch at a answers, but has stopped checking the fabric
              runbook_url: docs/runbook.md#fabwatchstalled

  - name: half of the links go unread
    interval: 1m
    input_series:
      - series: 'fabwatch_build_info{job="net",instance="a",fabric="east"}'
        values: 1x60
      - series: 'fabwatch_step_timestamp_seconds{job="net",instance="a"}'
        values: 0+60x60
      - series: 'fabwatch_seen_seconds_total{job="net",instance="a"}'
        values: 0+60x20 1230+30x39
    alert_rule_test:
      - eval_time: 20m
        alertname: FabwatchBlind
        exp_alerts: []
      - eval_time: 40m
        alertname: FabwatchBlind
        exp_alerts:
          - exp_labels: {job: net, instance: a, fabric: east, severity: critical}
            exp_annotations:
              summary: fabwatch at a can read 50% of the links of east
              runbook_url: docs/runbook.md#fabwatchblind

  - name: a daemon that is back after five minutes is not blind
    interval: 1m
    input_series:
      - series: 'fabwatch_build_info{job="net",instance="a",fabric="east"}'
        values: 1x60
      - series: 'fabwatch_step_timestamp_seconds{job="net",instance="a"}'
        values: 0+60x10 _x5 960+60x30
      - series: 'fabwatch_seen_seconds_total{job="net",instance="a"}'
        values: 0+60x10 _x5 600+60x30
    alert_rule_test:
      - eval_time: 19m
        alertname: FabwatchBlind
        exp_alerts: []
      - eval_time: 26m
        alertname: FabwatchBlind
        exp_alerts: []
      - eval_time: 28m
        alertname: FabwatchBlind
        exp_alerts: []

  - name: a source fails, and is then silenced
    interval: 1m
    input_series:
      - series: 'fabwatch_build_info{job="net",instance="a",fabric="east"}'
        values: 1x60
      - series: 'fabwatch_source_up{job="net",instance="a",source="ufm"}'
        values: 1x4 0x30
      - series: 'fabwatch_source_up{job="net",instance="a",source="slurm"}'
        values: 1 0 1 0 1x30
      - series: 'fabwatch_incident_info{job="net",instance="a",key="k",source="ufm"}'
        values: 1x35
      - series: 'fabwatch_incident_silenced{job="net",instance="a",key="k"}'
        values: 0x19 1x15
    alert_rule_test:
      - eval_time: 8m
        alertname: FabwatchSourceDown
        exp_alerts: []
      - eval_time: 12m
        alertname: FabwatchSourceDown
        exp_alerts:
          - exp_labels: {job: net, instance: a, fabric: east, severity: warning, source: ufm}
            exp_annotations:
              summary: fabwatch at a cannot read its source ufm
              runbook_url: docs/runbook.md#fabwatchsourcedown
      - eval_time: 22m
        alertname: FabwatchSourceDown
        exp_alerts: []

  - name: one slow step is forgiven, and many are not
    interval: 1m
    input_series:
      - series: 'fabwatch_build_info{job="net",instance="a",fabric="east"}'
        values: 1x60
      - series: 'fabwatch_interval_seconds{job="net",instance="a"}'
        values: 10x60
      - series: 'fabwatch_step_duration_seconds{job="net",instance="a"}'
        values: 1 200 1x18 15x39
    alert_rule_test:
      - eval_time: 17m
        alertname: FabwatchFallingBehind
        exp_alerts: []
      - eval_time: 50m
        alertname: FabwatchFallingBehind
        exp_alerts:
          - exp_labels: {job: net, instance: a, fabric: east, severity: warning}
            exp_annotations:
              summary: fabwatch at a needs longer than its interval for a step
              runbook_url: docs/runbook.md#fabwatchfallingbehind

  - name: one receiver keeps failing, and another succeeds on a retry
    interval: 1m
    input_series:
      - series: 'fabwatch_build_info{job="net",instance="a",fabric="east"}'
        values: 1x60
      - series: 'fabwatch_notifications_failures_total{job="net",instance="a",receiver="pager"}'
        values: 0+1x30
      - series: 'fabwatch_notifications_sent_total{job="net",instance="a",receiver="pager"}'
        values: 3x30
      - series: 'fabwatch_notifications_failures_total{job="net",instance="a",receiver="chat"}'
        values: 0 1x29
      - series: 'fabwatch_notifications_sent_total{job="net",instance="a",receiver="chat"}'
        values: 0 0 1x28
    alert_rule_test:
      - eval_time: 3m
        alertname: FabwatchReceiverFailing
        exp_alerts: []
      - eval_time: 10m
        alertname: FabwatchReceiverFailing
        exp_alerts:
          - exp_labels: {job: net, instance: a, fabric: east, severity: critical, receiver: pager}
            exp_annotations:
              summary: fabwatch at a cannot send to pager
              runbook_url: docs/runbook.md#fabwatchreceiverfailing

  - name: an alert is given up
    interval: 1m
    input_series:
      - series: 'fabwatch_build_info{job="net",instance="a",fabric="east"}'
        values: 1x90
      - series: 'fabwatch_notifications_dropped_total{job="net",instance="a",receiver="chat"}'
        values: 0x4 1x85
    alert_rule_test:
      - eval_time: 4m
        alertname: FabwatchAlertsDropped
        exp_alerts: []
      - eval_time: 7m
        alertname: FabwatchAlertsDropped
        exp_alerts:
          - exp_labels: {job: net, instance: a, fabric: east, severity: warning, receiver: chat}
            exp_annotations:
              summary: fabwatch at a dropped alerts for chat
              runbook_url: docs/runbook.md#fabwatchalertsdropped
      - eval_time: 80m
        alertname: FabwatchAlertsDropped
        exp_alerts: []

  - name: the disk is full for a quarter of an hour
    interval: 1m
    input_series:
      - series: 'fabwatch_build_info{job="net",instance="a",fabric="east"}'
        values: 1x60
      - series: 'fabwatch_state_ok{job="net",instance="a"}'
        values: 1x4 0x14 1x10
    alert_rule_test:
      - eval_time: 7m
        alertname: FabwatchStateUnwritable
        exp_alerts: []
      - eval_time: 12m
        alertname: FabwatchStateUnwritable
        exp_alerts:
          - exp_labels: {job: net, instance: a, fabric: east, severity: warning, source: state}
            exp_annotations:
              summary: fabwatch at a cannot write its state
              runbook_url: docs/runbook.md#fabwatchstateunwritable
      - eval_time: 22m
        alertname: FabwatchStateUnwritable
        exp_alerts: []

  - name: a handover, and later no master for ten minutes
    interval: 30s
    input_series:
      - series: 'fabwatch_build_info{job="net",instance="a",fabric="east"}'
        values: 1x60
      - series: 'fabwatch_subnet_managers{job="net",instance="a",source="ib",state="master"}'
        values: 1x4 0 1x4 0x20 1x20
      - series: 'fabwatch_subnet_managers{job="net",instance="a",source="ib",state="standby"}'
        values: 0x60
    alert_rule_test:
      - eval_time: 4m
        alertname: FabwatchNoSubnetManager
        exp_alerts: []
      - eval_time: 8m
        alertname: FabwatchNoSubnetManager
        exp_alerts:
          - exp_labels: {job: net, instance: a, fabric: east, severity: critical, source: ib}
            exp_annotations:
              summary: east has no master subnet manager
              runbook_url: docs/runbook.md#subnet_manager
      - eval_time: 20m
        alertname: FabwatchNoSubnetManager
        exp_alerts: []

  - name: the breaker trips, and is reset after ten minutes
    interval: 1m
    input_series:
      - series: 'fabwatch_build_info{job="net",instance="a",fabric="east"}'
        values: 1x30
      - series: 'fabwatch_breaker_tripped{job="net",instance="a"}'
        values: 0x4 1x9 0x10
    alert_rule_test:
      - eval_time: 4m
        alertname: FabwatchBreakerTripped
        exp_alerts: []
      - eval_time: 7m
        alertname: FabwatchBreakerTripped
        exp_alerts:
          - exp_labels: {job: net, instance: a, fabric: east, severity: warning}
            exp_annotations:
              summary: fabwatch at a has stopped its automatic actions
              runbook_url: docs/runbook.md#fabwatchbreakertripped
      - eval_time: 17m
        alertname: FabwatchBreakerTripped
        exp_alerts: []

  - name: one action is pending for three minutes, and a later one for a quarter of an hour
    interval: 1m
    input_series:
      - series: 'fabwatch_build_info{job="net",instance="a",fabric="east"}'
        values: 1x40
      - series: 'fabwatch_actions_pending{job="net",instance="a"}'
        values: 0 1x2 0x5 1x14 0x10
    alert_rule_test:
      - eval_time: 15m
        alertname: FabwatchActionStuck
        exp_alerts: []
      - eval_time: 22m
        alertname: FabwatchActionStuck
        exp_alerts:
          - exp_labels: {job: net, instance: a, fabric: east, severity: warning}
            exp_annotations:
              summary: fabwatch at a cannot tell whether an action took effect
              runbook_url: docs/runbook.md#fabwatchactionstuck
      - eval_time: 27m
        alertname: FabwatchActionStuck
        exp_alerts: []
