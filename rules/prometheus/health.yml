# Alerts about fabwatch itself and the subnet manager. Load these even if it sends its own alerts,
# since it cannot say that it is down. docs/grafana.md says how to turn runbook_url into an address.
groups:
  - name: fabwatch-health
    rules:
      - alert: FabwatchUnwatched
        # A fabric is remembered for a day. After that, this fires only if no fabric is watched.
        expr: |
          (
            max by (fabric) (last_over_time(fabwatch_build_info[1d]))
            unless max by (fabric) (fabwatch_build_info)
          )
          or on () absent(fabwatch_build_info)
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: 'No fabwatch daemon is watching {{ or $labels.fabric "any fabric" }}'
          runbook_url: docs/runbook.md#fabwatchunwatched

      - alert: FabwatchDown
        # Any target that was fabwatch in the last day counts, whatever its scrape job is called.
        expr: |
          (up == 0) * on (job, instance) group_left (fabric)
            topk by (job, instance) (1, last_over_time(fabwatch_build_info[1d]))
          or on (job, instance) up{job=~".*fabwatch.*"} == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: fabwatch at {{ $labels.instance }} does not answer
          runbook_url: docs/runbook.md#fabwatchdown

      - alert: FabwatchStalled
        expr: |
          (time() - fabwatch_step_timestamp_seconds > 3 * fabwatch_interval_seconds + 120)
          * on (job, instance) group_left (fabric) instance:fabwatch_fabric:info
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: fabwatch at {{ $labels.instance }} answers, but has stopped checking the fabric
          runbook_url: docs/runbook.md#fabwatchstalled

      - alert: FabwatchBlind
        # `for` is longer than the 10-minute window, because a restart counts as unseen time.
        expr: instance:fabwatch_links_seen:ratio10m < 0.75
        for: 11m
        labels:
          severity: critical
        annotations:
          summary: >-
            fabwatch at {{ $labels.instance }} can read
            {{ $value | humanizePercentage }} of the links of {{ $labels.fabric }}
          runbook_url: docs/runbook.md#fabwatchblind

      - alert: FabwatchSourceDown
        expr: |
          (fabwatch_source_up == 0)
          * on (job, instance) group_left (fabric) instance:fabwatch_fabric:info
          unless on (job, instance, source)
            (fabwatch_incident_info and on (job, instance, key) fabwatch_incident_silenced == 1)
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: fabwatch at {{ $labels.instance }} cannot read its source {{ $labels.source }}
          runbook_url: docs/runbook.md#fabwatchsourcedown

      - alert: FabwatchNoSubnetManager
        expr: |
          (sum without (state) (fabwatch_subnet_managers{state="master"}) == 0)
          * on (job, instance) group_left (fabric) instance:fabwatch_fabric:info
          unless on (job, instance)
            (
              fabwatch_incident_info{kind="subnet_manager"}
              and on (job, instance, key) fabwatch_incident_silenced == 1
            )
        # Longer than a standby needs to take over.
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: '{{ $labels.fabric }} has no master subnet manager'
          runbook_url: docs/runbook.md#subnet_manager

      - alert: FabwatchFallingBehind
        expr: |
          (avg_over_time(fabwatch_step_duration_seconds[10m]) > fabwatch_interval_seconds)
          * on (job, instance) group_left (fabric) instance:fabwatch_fabric:info
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: fabwatch at {{ $labels.instance }} needs longer than its interval for a step
          runbook_url: docs/runbook.md#fabwatchfallingbehind

      - alert: FabwatchReceiverFailing
        expr: |
          (
            increase(fabwatch_notifications_failures_total[15m]) > 0
            unless increase(fabwatch_notifications_sent_total[15m]) > 0
          )
          * on (job, instance) group_left (fabric) instance:fabwatch_fabric:info
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: fabwatch at {{ $labels.instance }} cannot send to {{ $labels.receiver }}
          runbook_url: docs/runbook.md#fabwatchreceiverfailing

      - alert: FabwatchAlertsDropped
        expr: |
          (increase(fabwatch_notifications_dropped_total[1h]) > 0)
          * on (job, instance) group_left (fabric) instance:fabwatch_fabric:info
        labels:
          severity: warning
        annotations:
          summary: fabwatch at {{ $labels.instance }} dropped alerts for {{ $labels.receiver }}
          runbook_url: docs/runbook.md#fabwatchalertsdropped

      - alert: FabwatchStateUnwritable
        expr: |
          (fabwatch_state_ok == 0)
          * on (job, instance) group_left (fabric) instance:fabwatch_fabric:info
        for: 5m
        labels:
          severity: warning
          source: state  # As in the incident that the daemon raises for it.
        annotations:
          summary: fabwatch at {{ $labels.instance }} cannot write its state
          runbook_url: docs/runbook.md#fabwatchstateunwritable

      - alert: FabwatchBreakerTripped
        expr: |
          (fabwatch_breaker_tripped == 1)
          * on (job, instance) group_left (fabric) instance:fabwatch_fabric:info
        labels:
          severity: warning
        annotations:
          summary: fabwatch at {{ $labels.instance }} has stopped its automatic actions
          runbook_url: docs/runbook.md#fabwatchbreakertripped

      - alert: FabwatchActionStuck
        expr: |
          (fabwatch_actions_pending > 0)
          * on (job, instance) group_left (fabric) instance:fabwatch_fabric:info
        # An action takes seconds, and the daemon asks its device again every minute.
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: fabwatch at {{ $labels.instance }} cannot tell whether an action took effect
          runbook_url: docs/runbook.md#fabwatchactionstuck
