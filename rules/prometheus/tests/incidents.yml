rule_files: [../recording.yml, ../incidents.yml]
tests:
  - name: a pair gives one alert, which a silence on either daemon ends
    interval: 1m
    input_series:
      - series: 'fabwatch_build_info{job="net",instance="a",fabric="east"}'
        values: 1x60
      - series: 'fabwatch_build_info{job="net",instance="b",fabric="east"}'
        values: 1x60
      - series: 'fabwatch_incident_info{job="net",instance="a",key="k",kind="flap",severity="warning",subject="link",node="h1",port="mlx5_0",rack="A1",peer_node="l0",peer_port="1",peer_rack="N1"}'
        values: 1x30
      - series: 'fabwatch_incident_info{job="net",instance="b",key="k",kind="flap",severity="warning",subject="link",node="h1",port="mlx5_0",rack="A1",peer_node="l0",peer_port="1",peer_rack="N1"}'
        values: 1x30
      - series: 'fabwatch_incident_silenced{job="net",instance="a",key="k"}'
        values: 0x30
      - series: 'fabwatch_incident_silenced{job="net",instance="b",key="k"}'
        values: 0x9 1x9 0x10
      - series: 'fabwatch_incident_action_info{job="net",instance="a",key="k",action="Reseat it."}'
        values: 1x30
      - series: 'fabwatch_incident_gpus_lost{job="net",instance="a",key="k"}'
        values: 12.5x30
      - series: 'fabwatch_incident_gpus_lost{job="net",instance="b",key="k"}'
        values: 12x30
    alert_rule_test:
      - eval_time: 2m
        alertname: FabwatchIncident
        exp_alerts:
          - exp_labels: {fabric: east, key: k, kind: flap, severity: warning, subject: link, node: h1, port: mlx5_0, rack: A1, peer_node: l0, peer_port: 1, peer_rack: N1}
            exp_annotations:
              summary: "flap on east: h1:mlx5_0 ↔ l0:1"
              action: Reseat it.
              cost: The work of 12.5 GPUs is being lost
              runbook_url: docs/runbook.md#flap
      - eval_time: 15m
        alertname: FabwatchIncident
        exp_alerts: []
      - eval_time: 21m
        alertname: FabwatchIncident
        exp_alerts:
          - exp_labels: {fabric: east, key: k, kind: flap, severity: warning, subject: link, node: h1, port: mlx5_0, rack: A1, peer_node: l0, peer_port: 1, peer_rack: N1}
            exp_annotations:
              summary: "flap on east: h1:mlx5_0 ↔ l0:1"
              action: Reseat it.
              cost: The work of 12.5 GPUs is being lost
              runbook_url: docs/runbook.md#flap

  - name: a node and a source are named, and the watch list pages no one
    interval: 1m
    input_series:
      - series: 'fabwatch_build_info{job="net",instance="a",fabric="east"}'
        values: 1x60
      - series: 'fabwatch_incident_info{job="net",instance="a",key="n",kind="node_down",severity="critical",node="l3"}'
        values: 1x5
      - series: 'fabwatch_incident_info{job="net",instance="a",key="s",kind="source_down",severity="warning",source="ufm"}'
        values: 1x5
      - series: 'fabwatch_incident_info{job="net",instance="a",key="o",kind="outlier",severity="info",node="h2"}'
        values: 1x5
    alert_rule_test:
      - eval_time: 2m
        alertname: FabwatchIncident
        exp_alerts:
          - exp_labels: {fabric: east, key: n, kind: node_down, severity: critical, node: l3}
            exp_annotations:
              summary: "node_down on east: l3"
              action: ""
              cost: ""
              runbook_url: docs/runbook.md#node_down
          - exp_labels: {fabric: east, key: s, kind: source_down, severity: warning, source: ufm}
            exp_annotations:
              summary: "source_down on east: ufm"
              action: ""
              cost: ""
              runbook_url: docs/runbook.md#source_down

  - name: a restart of the daemon does not resolve it
    interval: 1m
    input_series:
      - series: 'fabwatch_build_info{job="net",instance="a",fabric="east"}'
        values: 1x4 stale _ 1x20
      - series: 'fabwatch_incident_info{job="net",instance="a",key="n",kind="node_down",severity="critical",node="l3"}'
        values: 1x4 stale _ 1x4 stale
    alert_rule_test:
      - eval_time: 6m
        alertname: FabwatchIncident
        exp_alerts:
          - exp_labels: {fabric: east, key: n, kind: node_down, severity: critical, node: l3}
            exp_annotations:
              summary: "node_down on east: l3"
              action: ""
              cost: ""
              runbook_url: docs/runbook.md#node_down
      - eval_time: 17m
        alertname: FabwatchIncident
        exp_alerts: []
