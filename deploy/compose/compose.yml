# fabwatch on an emulated cluster, with Prometheus, Alertmanager, Grafana and Mosquitto.
# None of them asks for a password to read, so every port is published on loopback only.
name: fabwatch

x-service: &service
  restart: unless-stopped
  security_opt: [no-new-privileges:true]

services:
  fabwatch:
    <<: *service
    build:
      context: ../..
      dockerfile: deploy/Dockerfile
    command: [run, --config, /etc/fabwatch/fabwatch.toml]
    ports: ["127.0.0.1:10490:10490"]
    volumes:
      - ./fabwatch:/etc/fabwatch:ro
      - fabwatch:/var/lib/fabwatch
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    depends_on: [mosquitto]
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - import urllib.request as r; r.build_opener(r.ProxyHandler({})).open("http://127.0.0.1:10490/readyz")
      interval: 30s
      start_period: 1m

  prometheus:
    <<: *service
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../../rules/prometheus:/etc/prometheus/fabwatch:ro
      - prometheus:/prometheus

  alertmanager:
    <<: *service
    image: prom/alertmanager:v0.28.1
    ports: ["127.0.0.1:9093:9093"]
    volumes:
      - ./alertmanager.yml:/etc/alertmanager/alertmanager.yml:ro
      - alertmanager:/alertmanager

  grafana:
    <<: *service
    image: grafana/grafana:12.2.0
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/fabwatch/fabwatch-overview.json
    volumes:
      - ../grafana/provisioning:/etc/grafana/provisioning:ro
      - ../grafana/dashboards:/etc/grafana/fabwatch:ro
      - grafana:/var/lib/grafana

  mosquitto:
    <<: *service
    image: eclipse-mosquitto:2.0.22
    ports: ["127.0.0.1:1883:1883"]
    volumes:
      - ./mosquitto.conf:/mosquitto/config/mosquitto.conf:ro

volumes:
  fabwatch:
  prometheus:
  alertmanager:
  grafana:
