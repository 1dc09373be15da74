# Gives fabwatch's series the names of node_exporter. See "Moving in" in docs/grafana.md.
# Each series has the label `from_fabwatch`, which is the daemon that it came from.
# `make generated` writes this file.
groups:
  - name: fabwatch-as-node-exporter
    rules:
      # Of two daemons that read a port, take the one that has run longer.
      - record: port:fabwatch_as_node_exporter:info
        expr: |
          label_replace(
            bottomk by (guid, number) (1,
              label_join(fabwatch_port_info{role="host", guid!="", number!=""}, "id", "|", "job", "instance", "node", "port")
              * on (job, instance) group_left () process_start_time_seconds
            ) ^ 0,
            "from_fabwatch", "$1", "instance", "(.*)"
          )

      # A host's series keep the job and instance of its node_exporter, if it has one.
      - record: host:fabwatch_as_node_exporter:info
        expr: |
          topk by (host) (1, max by (host, host_job, host_instance) (
            label_replace(
              label_replace(
                label_replace(
                  node_uname_info,
                  "host", "$1", "nodename", "([^.]*).*"
                ),
                "host_job", "$1", "job", "(.*)"
              ),
              "host_instance", "$1", "instance", "(.*)"
            )
          ))

      # Leave out the hosts whose node_exporter still reports InfiniBand.
      - record: device:fabwatch_as_node_exporter:info
        expr: |
          max without (node, role, guid, number, lid, peer_node, peer_port, host, host_job, host_instance) (
            label_replace(
              label_replace(
                label_replace(
                  label_replace(
                    label_replace(
                      label_replace(
                        port:fabwatch_as_node_exporter:info,
                        "host", "$1", "node", "([^.]*).*"
                      )
                      * on (host) group_left (host_job, host_instance) host:fabwatch_as_node_exporter:info
                      or on (id) port:fabwatch_as_node_exporter:info,
                      "instance", "$1", "node", "(.*)"
                    ),
                    "instance", "$1", "host_instance", "(.+)"
                  ),
                  "job", "$1", "host_job", "(.+)"
                ),
                "device", "$1", "port", "(.*?)(/[0-9]+)?"
              ),
              "port", "$1", "number", "(.*)"
            )
          )
          unless on (instance) node_infiniband_state_id{from_fabwatch=""}

      - record: node_infiniband_state_id
        expr: |
          max without (id) (
            label_join((fabwatch_port_up == 0) + 1 or 2 + 2 * fabwatch_port_active, "id", "|", "job", "instance", "node", "port")
            * on (id) group_right () device:fabwatch_as_node_exporter:info
          )

      - record: node_infiniband_physical_state_id
        expr: |
          max without (id) (
            label_join((fabwatch_port_up == 1) * 5 or (fabwatch_port_enabled == 0) + 3 or fabwatch_port_up + 2, "id", "|", "job", "instance", "node", "port")
            * on (id) group_right () device:fabwatch_as_node_exporter:info
          )

      - record: node_infiniband_rate_bytes_per_second
        expr: |
          max without (id) (
            label_join(fabwatch_port_speed_bytes_per_second, "id", "|", "job", "instance", "node", "port")
            * on (id) group_right () device:fabwatch_as_node_exporter:info
          )

      - record: node_infiniband_port_data_transmitted_bytes_total
        expr: |
          max without (id) (
            label_join(fabwatch_port_tx_bytes_total, "id", "|", "job", "instance", "node", "port")
            * on (id) group_right () device:fabwatch_as_node_exporter:info
          )

      - record: node_infiniband_port_data_received_bytes_total
        expr: |
          max without (id) (
            label_join(fabwatch_port_rx_bytes_total, "id", "|", "job", "instance", "node", "port")
            * on (id) group_right () device:fabwatch_as_node_exporter:info
          )

      - record: node_infiniband_port_packets_transmitted_total
        expr: |
          max without (id) (
            label_join(fabwatch_port_tx_packets_total, "id", "|", "job", "instance", "node", "port")
            * on (id) group_right () device:fabwatch_as_node_exporter:info
          )

      - record: node_infiniband_port_packets_received_total
        expr: |
          max without (id) (
            label_join(fabwatch_port_rx_packets_total, "id", "|", "job", "instance", "node", "port")
            * on (id) group_right () device:fabwatch_as_node_exporter:info
          )

      - record: node_infiniband_link_downed_total
        expr: |
          max without (id) (
            label_join(fabwatch_port_link_downs_total, "id", "|", "job", "instance", "node", "port")
            * on (id) group_right () device:fabwatch_as_node_exporter:info
          )

      - record: node_infiniband_link_error_recovery_total
        expr: |
          max without (id) (
            label_join(fabwatch_port_link_recoveries_total, "id", "|", "job", "instance", "node", "port")
            * on (id) group_right () device:fabwatch_as_node_exporter:info
          )

      - record: node_infiniband_symbol_error_total
        expr: |
          max without (id) (
            label_join(fabwatch_port_symbol_errors_total, "id", "|", "job", "instance", "node", "port")
            * on (id) group_right () device:fabwatch_as_node_exporter:info
          )

      - record: node_infiniband_port_errors_received_total
        expr: |
          max without (id) (
            label_join(fabwatch_port_rx_errors_total, "id", "|", "job", "instance", "node", "port")
            * on (id) group_right () device:fabwatch_as_node_exporter:info
          )

      - record: node_infiniband_port_receive_switch_relay_errors_total
        expr: |
          max without (id) (
            label_join(fabwatch_port_relay_errors_total, "id", "|", "job", "instance", "node", "port")
            * on (id) group_right () device:fabwatch_as_node_exporter:info
          )

      - record: node_infiniband_port_discards_transmitted_total
        expr: |
          max without (id) (
            label_join(fabwatch_port_tx_discards_total, "id", "|", "job", "instance", "node", "port")
            * on (id) group_right () device:fabwatch_as_node_exporter:info
          )

      - record: node_infiniband_port_constraint_errors_transmitted_total
        expr: |
          max without (id) (
            label_join(fabwatch_port_tx_constraint_errors_total, "id", "|", "job", "instance", "node", "port")
            * on (id) group_right () device:fabwatch_as_node_exporter:info
          )

      - record: node_infiniband_port_constraint_errors_received_total
        expr: |
          max without (id) (
            label_join(fabwatch_port_rx_constraint_errors_total, "id", "|", "job", "instance", "node", "port")
            * on (id) group_right () device:fabwatch_as_node_exporter:info
          )

      - record: node_infiniband_local_link_integrity_errors_total
        expr: |
          max without (id) (
            label_join(fabwatch_port_integrity_errors_total, "id", "|", "job", "instance", "node", "port")
            * on (id) group_right () device:fabwatch_as_node_exporter:info
          )

      - record: node_infiniband_excessive_buffer_overrun_errors_total
        expr: |
          max without (id) (
            label_join(fabwatch_port_buffer_overruns_total, "id", "|", "job", "instance", "node", "port")
            * on (id) group_right () device:fabwatch_as_node_exporter:info
          )

      - record: node_infiniband_vl15_dropped_total
        expr: |
          max without (id) (
            label_join(fabwatch_port_vl15_dropped_total, "id", "|", "job", "instance", "node", "port")
            * on (id) group_right () device:fabwatch_as_node_exporter:info
          )

      - record: node_infiniband_port_transmit_wait_total
        expr: |
          max without (id) (
            label_join(fabwatch_port_tx_wait_ticks_total, "id", "|", "job", "instance", "node", "port")
            * on (id) group_right () device:fabwatch_as_node_exporter:info
          )

      - record: node_infiniband_port_discards_received_total
        expr: |
          max without (id) (
            label_join(fabwatch_port_rx_discards_total, "id", "|", "job", "instance", "node", "port")
            * on (id) group_right () device:fabwatch_as_node_exporter:info
          )

      - record: node_infiniband_packet_sequence_errors_total
        expr: |
          max without (id) (
            label_join(fabwatch_port_transport_retries_total, "id", "|", "job", "instance", "node", "port")
            * on (id) group_right () device:fabwatch_as_node_exporter:info
          )

      - record: node_infiniband_local_ack_timeout_errors_total
        expr: |
          max without (id) (
            label_join(fabwatch_port_transport_timeouts_total, "id", "|", "job", "instance", "node", "port")
            * on (id) group_right () device:fabwatch_as_node_exporter:info
          )

      - record: node_infiniband_np_ecn_marked_roce_packets_received_total
        expr: |
          max without (id) (
            label_join(fabwatch_port_ecn_marks_total, "id", "|", "job", "instance", "node", "port")
            * on (id) group_right () device:fabwatch_as_node_exporter:info
          )

      - record: node_infiniband_np_cnp_packets_sent_total
        expr: |
          max without (id) (
            label_join(fabwatch_port_cnp_sent_total, "id", "|", "job", "instance", "node", "port")
            * on (id) group_right () device:fabwatch_as_node_exporter:info
          )

      - record: node_infiniband_rp_cnp_packets_handled_total
        expr: |
          max without (id) (
            label_join(fabwatch_port_cnp_handled_total, "id", "|", "job", "instance", "node", "port")
            * on (id) group_right () device:fabwatch_as_node_exporter:info
          )
