# Gives fabwatch's series the names of infiniband_exporter. See "Moving in" in docs/grafana.md.
# Each series has the label `from_fabwatch`, which is the daemon that it came from.
# `make generated` writes this file.
groups:
  - name: fabwatch-as-infiniband-exporter
    rules:
      # Of two daemons that read a port, take the one that has run longer.
      - record: port:fabwatch_as_infiniband_exporter:info
        expr: |
          label_replace(
            bottomk by (guid, number) (1,
              label_join(fabwatch_port_info{guid!="", number!=""}, "id", "|", "job", "instance", "node", "port")
              * on (job, instance) group_left () process_start_time_seconds
            ) ^ 0,
            "from_fabwatch", "$1", "instance", "(.*)"
          )

      - record: named:fabwatch_as_infiniband_exporter:info
        expr: |
          max without (node, role) (
            label_replace(
              label_replace(
                label_replace(
                  port:fabwatch_as_infiniband_exporter:info{role="switch"},
                  "name", "$1", "node", "(.*)"
                ),
                "type", "SW", "role", ".*"
              )
              or label_replace(
                label_replace(
                  label_join(port:fabwatch_as_infiniband_exporter:info{role="host", lid!=""}, "name", " ", "node", "port"),
                  "name", "$1", "name", "(.*)/[0-9]+"
                ),
                "type", "CA", "role", ".*"
              ),
              "port", "$1", "number", "(.*)"
            )
          )

      - record: peer:fabwatch_as_infiniband_exporter:info
        expr: |
          max by (id, uplink, uplink_guid, uplink_type, uplink_lid, uplink_port) (
            label_replace(
              label_replace(
                label_replace(
                  label_replace(
                    label_replace(
                      named:fabwatch_as_infiniband_exporter:info,
                      "uplink", "$1", "name", "(.*)"
                    ),
                    "uplink_guid", "$1", "guid", "(.*)"
                  ),
                  "uplink_type", "$1", "type", "(.*)"
                ),
                "uplink_lid", "$1", "lid", "(.*)"
              ),
              "uplink_port", "$1", "number", "(.*)"
            )
          )

      # Leave out what the exporter itself reports.
      - record: switch:fabwatch_as_infiniband_exporter:info
        expr: |
          max without (number, lid, name, type, peer_node, peer_port) (
            named:fabwatch_as_infiniband_exporter:info{type="SW"}
            unless on (guid) infiniband_switch_info{from_fabwatch=""}
          )

      - record: infiniband_switch_info
        expr: |
          max without (id, port, number, name, type, peer_node, peer_port) (
            label_replace(
              named:fabwatch_as_infiniband_exporter:info and on (id) switch:fabwatch_as_infiniband_exporter:info,
              "switch", "$1", "name", "(.*)"
            )
          )

      - record: infiniband_switch_uplink_info
        expr: |
          max without (id, number, lid, name, type, peer_node, peer_port) (
            label_join(label_replace(
              named:fabwatch_as_infiniband_exporter:info and on (id) switch:fabwatch_as_infiniband_exporter:info,
              "switch", "$1", "name", "(.*)"
            ), "id", "|", "job", "instance", "peer_node", "peer_port")
            * on (id) group_left (uplink, uplink_guid, uplink_type, uplink_lid, uplink_port) peer:fabwatch_as_infiniband_exporter:info
          )

      - record: infiniband_switch_port_rate_bytes_per_second
        expr: |
          max without (id) (
            label_join(fabwatch_port_speed_bytes_per_second, "id", "|", "job", "instance", "node", "port")
            * on (id) group_right () switch:fabwatch_as_infiniband_exporter:info
          )

      - record: infiniband_switch_port_transmit_data_bytes_total
        expr: |
          max without (id) (
            label_join(fabwatch_port_tx_bytes_total, "id", "|", "job", "instance", "node", "port")
            * on (id) group_right () switch:fabwatch_as_infiniband_exporter:info
          )

      - record: infiniband_switch_port_receive_data_bytes_total
        expr: |
          max without (id) (
            label_join(fabwatch_port_rx_bytes_total, "id", "|", "job", "instance", "node", "port")
            * on (id) group_right () switch:fabwatch_as_infiniband_exporter:info
          )

      - record: infiniband_switch_port_transmit_packets_total
        expr: |
          max without (id) (
            label_join(fabwatch_port_tx_packets_total, "id", "|", "job", "instance", "node", "port")
            * on (id) group_right () switch:fabwatch_as_infiniband_exporter:info
          )

      - record: infiniband_switch_port_receive_packets_total
        expr: |
          max without (id) (
            label_join(fabwatch_port_rx_packets_total, "id", "|", "job", "instance", "node", "port")
            * on (id) group_right () switch:fabwatch_as_infiniband_exporter:info
          )

      - record: infiniband_switch_port_link_downed_total
        expr: |
          max without (id) (
            label_join(fabwatch_port_link_downs_total, "id", "|", "job", "instance", "node", "port")
            * on (id) group_right () switch:fabwatch_as_infiniband_exporter:info
          )

      - record: infiniband_switch_port_link_error_recovery_total
        expr: |
          max without (id) (
            label_join(fabwatch_port_link_recoveries_total, "id", "|", "job", "instance", "node", "port")
            * on (id) group_right () switch:fabwatch_as_infiniband_exporter:info
          )

      - record: infiniband_switch_port_symbol_error_total
        expr: |
          max without (id) (
            label_join(fabwatch_port_symbol_errors_total, "id", "|", "job", "instance", "node", "port")
            * on (id) group_right () switch:fabwatch_as_infiniband_exporter:info
          )

      - record: infiniband_switch_port_receive_errors_total
        expr: |
          max without (id) (
            label_join(fabwatch_port_rx_errors_total, "id", "|", "job", "instance", "node", "port")
            * on (id) group_right () switch:fabwatch_as_infiniband_exporter:info
          )

      - record: infiniband_switch_port_receive_switch_relay_errors_total
        expr: |
          max without (id) (
            label_join(fabwatch_port_relay_errors_total, "id", "|", "job", "instance", "node", "port")
            * on (id) group_right () switch:fabwatch_as_infiniband_exporter:info
          )

      - record: infiniband_switch_port_transmit_discards_total
        expr: |
          max without (id) (
            label_join(fabwatch_port_tx_discards_total, "id", "|", "job", "instance", "node", "port")
            * on (id) group_right () switch:fabwatch_as_infiniband_exporter:info
          )

      - record: infiniband_switch_port_transmit_constraint_errors_total
        expr: |
          max without (id) (
            label_join(fabwatch_port_tx_constraint_errors_total, "id", "|", "job", "instance", "node", "port")
            * on (id) group_right () switch:fabwatch_as_infiniband_exporter:info
          )

      - record: infiniband_switch_port_receive_constraint_errors_total
        expr: |
          max without (id) (
            label_join(fabwatch_port_rx_constraint_errors_total, "id", "|", "job", "instance", "node", "port")
            * on (id) group_right () switch:fabwatch_as_infiniband_exporter:info
          )

      - record: infiniband_switch_port_local_link_integrity_errors_total
        expr: |
          max without (id) (
            label_join(fabwatch_port_integrity_errors_total, "id", "|", "job", "instance", "node", "port")
            * on (id) group_right () switch:fabwatch_as_infiniband_exporter:info
          )

      - record: infiniband_switch_port_excessive_buffer_overrun_errors_total
        expr: |
          max without (id) (
            label_join(fabwatch_port_buffer_overruns_total, "id", "|", "job", "instance", "node", "port")
            * on (id) group_right () switch:fabwatch_as_infiniband_exporter:info
          )

      - record: infiniband_switch_port_vl15_dropped_total
        expr: |
          max without (id) (
            label_join(fabwatch_port_vl15_dropped_total, "id", "|", "job", "instance", "node", "port")
            * on (id) group_right () switch:fabwatch_as_infiniband_exporter:info
          )

      - record: infiniband_switch_port_transmit_wait_total
        expr: |
          max without (id) (
            label_join(fabwatch_port_tx_wait_ticks_total, "id", "|", "job", "instance", "node", "port")
            * on (id) group_right () switch:fabwatch_as_infiniband_exporter:info
          )

      # Leave out what the exporter itself reports.
      - record: hca:fabwatch_as_infiniband_exporter:info
        expr: |
          max without (number, lid, name, type, peer_node, peer_port) (
            named:fabwatch_as_infiniband_exporter:info{type="CA"}
            unless on (guid) infiniband_hca_info{from_fabwatch=""}
          )

      - record: infiniband_hca_info
        expr: |
          max without (id, port, number, name, type, peer_node, peer_port) (
            label_replace(
              named:fabwatch_as_infiniband_exporter:info and on (id) hca:fabwatch_as_infiniband_exporter:info,
              "hca", "$1", "name", "(.*)"
            )
          )

      - record: infiniband_hca_uplink_info
        expr: |
          max without (id, number, lid, name, type, peer_node, peer_port) (
            label_join(label_replace(
              named:fabwatch_as_infiniband_exporter:info and on (id) hca:fabwatch_as_infiniband_exporter:info,
              "hca", "$1", "name", "(.*)"
            ), "id", "|", "job", "instance", "peer_node", "peer_port")
            * on (id) group_left (uplink, uplink_guid, uplink_type, uplink_lid, uplink_port) peer:fabwatch_as_infiniband_exporter:info
          )

      - record: infiniband_hca_rate_bytes_per_second
        expr: |
          max without (id, port) (
            label_join(fabwatch_port_speed_bytes_per_second, "id", "|", "job", "instance", "node", "port")
            * on (id) group_right () hca:fabwatch_as_infiniband_exporter:info
          )

      - record: infiniband_hca_port_transmit_data_bytes_total
        expr: |
          max without (id) (
            label_join(fabwatch_port_tx_bytes_total, "id", "|", "job", "instance", "node", "port")
            * on (id) group_right () hca:fabwatch_as_infiniband_exporter:info
          )

      - record: infiniband_hca_port_receive_data_bytes_total
        expr: |
          max without (id) (
            label_join(fabwatch_port_rx_bytes_total, "id", "|", "job", "instance", "node", "port")
            * on (id) group_right () hca:fabwatch_as_infiniband_exporter:info
          )

      - record: infiniband_hca_port_transmit_packets_total
        expr: |
          max without (id) (
            label_join(fabwatch_port_tx_packets_total, "id", "|", "job", "instance", "node", "port")
            * on (id) group_right () hca:fabwatch_as_infiniband_exporter:info
          )

      - record: infiniband_hca_port_receive_packets_total
        expr: |
          max without (id) (
            label_join(fabwatch_port_rx_packets_total, "id", "|", "job", "instance", "node", "port")
            * on (id) group_right () hca:fabwatch_as_infiniband_exporter:info
          )

      - record: infiniband_hca_port_link_downed_total
        expr: |
          max without (id) (
            label_join(fabwatch_port_link_downs_total, "id", "|", "job", "instance", "node", "port")
            * on (id) group_right () hca:fabwatch_as_infiniband_exporter:info
          )

      - record: infiniband_hca_port_link_error_recovery_total
        expr: |
          max without (id) (
            label_join(fabwatch_port_link_recoveries_total, "id", "|", "job", "instance", "node", "port")
            * on (id) group_right () hca:fabwatch_as_infiniband_exporter:info
          )

      - record: infiniband_hca_port_symbol_error_total
        expr: |
          max without (id) (
            label_join(fabwatch_port_symbol_errors_total, "id", "|", "job", "instance", "node", "port")
            * on (id) group_right () hca:fabwatch_as_infiniband_exporter:info
          )

      - record: infiniband_hca_port_receive_errors_total
        expr: |
          max without (id) (
            label_join(fabwatch_port_rx_errors_total, "id", "|", "job", "instance", "node", "port")
            * on (id) group_right () hca:fabwatch_as_infiniband_exporter:info
          )

      - record: infiniband_hca_port_receive_switch_relay_errors_total
        expr: |
          max without (id) (
            label_join(fabwatch_port_relay_errors_total, "id", "|", "job", "instance", "node", "port")
            * on (id) group_right () hca:fabwatch_as_infiniband_exporter:info
          )

      - record: infiniband_hca_port_transmit_discards_total
        expr: |
          max without (id) (
            label_join(fabwatch_port_tx_discards_total, "id", "|", "job", "instance", "node", "port")
            * on (id) group_right () hca:fabwatch_as_infiniband_exporter:info
          )

      - record: infiniband_hca_port_transmit_constraint_errors_total
        expr: |
          max without (id) (
            label_join(fabwatch_port_tx_constraint_errors_total, "id", "|", "job", "instance", "node", "port")
            * on (id) group_right () hca:fabwatch_as_infiniband_exporter:info
          )

      - record: infiniband_hca_port_receive_constraint_errors_total
        expr: |
          max without (id) (
            label_join(fabwatch_port_rx_constraint_errors_total, "id", "|", "job", "instance", "node", "port")
            * on (id) group_right () hca:fabwatch_as_infiniband_exporter:info
          )

      - record: infiniband_hca_port_local_link_integrity_errors_total
        expr: |
          max without (id) (
            label_join(fabwatch_port_integrity_errors_total, "id", "|", "job", "instance", "node", "port")
            * on (id) group_right () hca:fabwatch_as_infiniband_exporter:info
          )

      - record: infiniband_hca_port_excessive_buffer_overrun_errors_total
        expr: |
          max without (id) (
            label_join(fabwatch_port_buffer_overruns_total, "id", "|", "job", "instance", "node", "port")
            * on (id) group_right () hca:fabwatch_as_infiniband_exporter:info
          )

      - record: infiniband_hca_port_vl15_dropped_total
        expr: |
          max without (id) (
            label_join(fabwatch_port_vl15_dropped_total, "id", "|", "job", "instance", "node", "port")
            * on (id) group_right () hca:fabwatch_as_infiniband_exporter:info
          )

      - record: infiniband_hca_port_transmit_wait_total
        expr: |
          max without (id) (
            label_join(fabwatch_port_tx_wait_ticks_total, "id", "|", "job", "instance", "node", "port")
            * on (id) group_right () hca:fabwatch_as_infiniband_exporter:info
          )
