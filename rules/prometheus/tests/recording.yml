rule_files: [../recording.yml]
tests:
  - name: a pair counts once, and fabrics stay apart
    interval: 1m
    input_series:
      - series: 'fabwatch_build_info{job="net",instance="a",fabric="east"}'
        values: 1x60
      - series: 'fabwatch_build_info{job="net",instance="b",fabric="east"}'
        values: 1x60
      - series: 'fabwatch_build_info{job="net",instance="c",fabric="west"}'
        values: 1x60
      - series: 'fabwatch_gpus_lost{job="net",instance="a"}'
        values: 30x10
      - series: 'fabwatch_gpus_lost{job="net",instance="b"}'
        values: 31x10
      - series: 'fabwatch_gpus_lost{job="net",instance="c"}'
        values: 5x10
      - series: 'fabwatch_gpus_at_risk{job="net",instance="a"}'
        values: 512x10
      - series: 'fabwatch_gpus_at_risk{job="net",instance="b"}'
        values: 512x10
      - series: 'fabwatch_incidents{job="net",instance="a",kind="flap",severity="warning"}'
        values: 2x10
      - series: 'fabwatch_incidents{job="net",instance="a",kind="optics",severity="warning"}'
        values: 2x10
      - series: 'fabwatch_incidents{job="net",instance="b",kind="flap",severity="warning"}'
        values: 2x10
      - series: 'fabwatch_incidents{job="net",instance="b",kind="optics",severity="warning"}'
        values: 2x10
      - series: 'fabwatch_tier_tx_bytes_total{job="net",instance="a",tier="scale-out",level="host"}'
        values: 0+600x10
      - series: 'fabwatch_tier_tx_bytes_total{job="net",instance="b",tier="scale-out",level="host"}'
        values: 0+600x10
    promql_expr_test:
      - expr: fabric:fabwatch_gpus_lost:max
        eval_time: 10m
        exp_samples:
          - labels: 'fabric:fabwatch_gpus_lost:max{fabric="east"}'
            value: 31
          - labels: 'fabric:fabwatch_gpus_lost:max{fabric="west"}'
            value: 5
      - expr: fabric:fabwatch_gpus_at_risk:max
        eval_time: 10m
        exp_samples:
          - labels: 'fabric:fabwatch_gpus_at_risk:max{fabric="east"}'
            value: 512
      - expr: fabric_severity:fabwatch_incidents:max
        eval_time: 10m
        exp_samples:
          - labels: 'fabric_severity:fabwatch_incidents:max{fabric="east",severity="warning"}'
            value: 4
      - expr: fabric_tier_level:fabwatch_tier_tx_bytes:rate5m
        eval_time: 10m
        exp_samples:
          - labels: 'fabric_tier_level:fabwatch_tier_tx_bytes:rate5m{fabric="east",tier="scale-out",level="host"}'
            value: 10
