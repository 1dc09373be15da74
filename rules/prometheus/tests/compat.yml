rule_files: [../compat/infiniband_exporter.yml, ../compat/node_exporter.yml]
tests:
  - name: the recorded series take over when the old exporters stop
    interval: 1m
    input_series:
      - series: 'process_start_time_seconds{job="net",instance="a"}'
        values: 100x9
      - series: 'fabwatch_port_info{job="net",instance="a",node="l0",port="2/1",role="switch",guid="0x01",number="3",lid="7",peer_node="h1",peer_port="mlx5_0/2"}'
        values: 1x9
      - series: 'fabwatch_port_info{job="net",instance="a",node="l0",port="2/2",role="switch",guid="0x01",number="4",lid="7"}'
        values: 1x9
      - series: 'fabwatch_port_info{job="net",instance="a",node="h1",port="mlx5_0/2",role="host",guid="0x02",number="2",lid="8",peer_node="l0",peer_port="2/1"}'
        values: 1x9
      - series: 'fabwatch_port_info{job="net",instance="a",node="eth-leaf",port="swp1",role="switch"}'
        values: 1x9
      - series: 'fabwatch_port_tx_bytes_total{job="net",instance="a",node="l0",port="2/1"}'
        values: 10x9
      - series: 'fabwatch_port_tx_bytes_total{job="net",instance="a",node="h1",port="mlx5_0/2"}'
        values: 20x9
      - series: 'fabwatch_port_tx_bytes_total{job="net",instance="a",node="eth-leaf",port="swp1"}'
        values: 30x9
      - series: 'fabwatch_port_speed_bytes_per_second{job="net",instance="a",node="h1",port="mlx5_0/2"}'
        values: 50000000000x9
      - series: 'infiniband_switch_info{job="ib",instance="mgmt",guid="0x01",lid="7",switch="l0"}'
        values: 1x2 stale
      - series: 'infiniband_hca_info{job="ib",instance="mgmt",guid="0x02",lid="8",hca="h1 mlx5_0"}'
        values: 1x2 stale
      - series: 'node_uname_info{job="node",instance="h1:9100",nodename="h1"}'
        values: 1x9
      - series: 'node_infiniband_state_id{job="node",instance="h1:9100",device="mlx5_0",port="2"}'
        values: 4x2 stale
    promql_expr_test:
      - eval_time: 2m
        expr: '{__name__=~"(node_)?infiniband_.*", from_fabwatch!=""}'
        exp_samples: []
      - eval_time: 5m
        expr: '{__name__=~"(node_)?infiniband_.*"}'
        exp_samples:
          - labels: 'infiniband_switch_info{job="net",instance="a",from_fabwatch="a",guid="0x01",lid="7",switch="l0"}'
            value: 1
          - labels: 'infiniband_switch_uplink_info{job="net",instance="a",from_fabwatch="a",guid="0x01",port="3",switch="l0",uplink="h1 mlx5_0",uplink_guid="0x02",uplink_lid="8",uplink_port="2",uplink_type="CA"}'
            value: 1
          - labels: 'infiniband_switch_port_transmit_data_bytes_total{job="net",instance="a",from_fabwatch="a",guid="0x01",port="3"}'
            value: 10
          - labels: 'infiniband_hca_info{job="net",instance="a",from_fabwatch="a",guid="0x02",lid="8",hca="h1 mlx5_0"}'
            value: 1
          - labels: 'infiniband_hca_uplink_info{job="net",instance="a",from_fabwatch="a",guid="0x02",port="2",hca="h1 mlx5_0",uplink="l0",uplink_guid="0x01",uplink_lid="7",uplink_port="3",uplink_type="SW"}'
            value: 1
          - labels: 'infiniband_hca_rate_bytes_per_second{job="net",instance="a",from_fabwatch="a",guid="0x02"}'
            value: 5e10
          - labels: 'infiniband_hca_port_transmit_data_bytes_total{job="net",instance="a",from_fabwatch="a",guid="0x02",port="2"}'
            value: 20
          - labels: 'node_infiniband_rate_bytes_per_second{job="node",instance="h1:9100",from_fabwatch="a",device="mlx5_0",port="2"}'
            value: 5e10
          - labels: 'node_infiniband_port_data_transmitted_bytes_total{job="node",instance="h1:9100",from_fabwatch="a",device="mlx5_0",port="2"}'
            value: 20

  - name: a pair gives one series, and a new one when the other daemon takes over
    interval: 1m
    input_series:
      - series: 'process_start_time_seconds{job="net",instance="a"}'
        values: 100x2 stale
      - series: 'process_start_time_seconds{job="net",instance="b"}'
        values: 200x9
      - series: 'fabwatch_port_info{job="net",instance="a",node="h1",port="mlx5_0",role="host",guid="0x02",number="1",lid="8"}'
        values: 1x2 stale
      - series: 'fabwatch_port_info{job="net",instance="b",node="h1",port="mlx5_0",role="host",guid="0x02",number="1",lid="8"}'
        values: 1x9
      - series: 'fabwatch_port_link_downs_total{job="net",instance="a",node="h1",port="mlx5_0"}'
        values: 9x2 stale
      - series: 'fabwatch_port_link_downs_total{job="net",instance="b",node="h1",port="mlx5_0"}'
        values: 2x9
    promql_expr_test:
      - eval_time: 2m
        expr: '{__name__=~".*link_downed_total"}'
        exp_samples:
          - labels: 'infiniband_hca_port_link_downed_total{job="net",instance="a",from_fabwatch="a",guid="0x02",port="1"}'
            value: 9
          - labels: 'node_infiniband_link_downed_total{job="net",instance="h1",from_fabwatch="a",device="mlx5_0",port="1"}'
            value: 9
      - eval_time: 3m
        expr: node_infiniband_link_downed_total
        exp_samples:
          - labels: 'node_infiniband_link_downed_total{job="net",instance="h1",from_fabwatch="b",device="mlx5_0",port="1"}'
            value: 2
