apiVersion: 1
datasources:
  - name: Prometheus
    uid: fabwatch-prometheus
    type: prometheus
    access: proxy
    url: http://prometheus:9090
    isDefault: true
    jsonData:
      timeInterval: 30s  # The scrape interval, from which Grafana works out the window of a rate.
