apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: inferloom
  labels:
    # kube-prometheus-stack takes only the monitors that bear the name of its Helm release.
    release: kube-prometheus-stack
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: inferloom
  # Gives job="inferloom", which the dashboard and the alert rules expect.
  jobLabel: app.kubernetes.io/name
  podMetricsEndpoints:
    - port: metrics
      interval: 15s
