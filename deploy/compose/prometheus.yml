global:
  scrape_interval: 30s
  evaluation_interval: 30s

rule_files: [fabwatch/*.yml]

alerting:
  alertmanagers:
    - static_configs:
        - targets: [alertmanager:9093]

scrape_configs:
  - job_name: fabwatch
    static_configs:
      - targets: [fabwatch:10490]
