apiVersion: 1
providers:
  - name: fabwatch
    folder: fabwatch
    type: file
    options:
      path: /etc/grafana/fabwatch
