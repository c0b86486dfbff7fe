apiVersion: 1
providers:
  - name: inferloom
    type: file
    options:
      path: /etc/grafana/dashboards
