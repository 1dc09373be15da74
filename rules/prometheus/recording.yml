# The alerts need the first two. The rest count a fabric once, however many daemons watch it, and
# are small enough to federate or to keep for years.
groups:
  - name: fabwatch-recording
    rules:
      - record: instance:fabwatch_fabric:info
        expr: |
          max by (job, instance, fabric) (topk by (job, instance) (1, fabwatch_build_info))

      - record: instance:fabwatch_links_seen:ratio10m
        expr: |
          clamp(
            delta(fabwatch_seen_seconds_total[10m]) / delta(fabwatch_step_timestamp_seconds[10m]),
            0, 1
          )
          * on (job, instance) group_left (fabric) instance:fabwatch_fabric:info

      - record: fabric:fabwatch_gpus_lost:max
        expr: |
          max by (fabric) (
            fabwatch_gpus_lost
            * on (job, instance) group_left (fabric) instance:fabwatch_fabric:info
          )

      - record: fabric:fabwatch_gpus_at_risk:max
        expr: |
          max by (fabric) (
            fabwatch_gpus_at_risk
            * on (job, instance) group_left (fabric) instance:fabwatch_fabric:info
          )

      - record: fabric_severity:fabwatch_incidents:max
        expr: |
          max by (fabric, severity) (
            sum by (job, instance, severity) (fabwatch_incidents)
            * on (job, instance) group_left (fabric) instance:fabwatch_fabric:info
          )

      - record: fabric_tier_level:fabwatch_tier_tx_bytes:rate5m
        expr: |
          max by (fabric, tier, level) (
            rate(fabwatch_tier_tx_bytes_total[5m])
            * on (job, instance) group_left (fabric) instance:fabwatch_fabric:info
          )
