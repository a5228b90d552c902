apiVersion: 1
providers:
  - {name: psfluid, type: file, options: {path: /etc/grafana/provisioning/dashboards}}
