# fabwatch's incidents as alerts. Leave this file out if a [[notify]] section already sends them.
groups:
  - name: fabwatch-incidents
    rules:
      - alert: FabwatchIncident
        # A pair of daemons gives one alert, and a silence on either of them holds.
        expr: |
          max by (
            fabric, key, kind, severity,
            subject, node, port, rack, peer_node, peer_port, peer_rack, source
          ) (
            fabwatch_incident_info{severity!="info"}
            * on (job, instance) group_left (fabric) instance:fabwatch_fabric:info
          )
          unless on (key) fabwatch_incident_silenced == 1
        # The daemon has already debounced the incident. This keeps the alert firing through a
        # restart.
        keep_firing_for: 3m
        annotations:
          summary: >-
            {{ $labels.kind }} on {{ $labels.fabric }}:
            {{ $labels.source }}{{ $labels.node }}{{ with $labels.port }}:{{ . }}{{ end }}
            {{- with $labels.peer_node }} ↔ {{ . }}:{{ $labels.peer_port }}{{ end }}
          # These change while the incident lasts, so as labels they would start new alerts.
          action: >-
            {{ with printf "fabwatch_incident_action_info{key=%q}" $labels.key | query }}
            {{- first . | label "action" }}{{ end }}
          cost: >-
            {{ with printf "max(fabwatch_incident_gpus_lost{key=%q})" $labels.key | query }}
            {{- first . | value | printf "The work of %.1f GPUs" }} is being lost{{ end }}
          runbook_url: docs/runbook.md#{{ $labels.kind }}
