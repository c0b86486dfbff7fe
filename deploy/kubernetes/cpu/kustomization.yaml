# The server, scraped by the Prometheus Operator and scaled on queue time.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
  - autoscaler.yaml
  - pod-monitor.yaml
patches:
  # The autoscaler owns the number, and applying this must not reset it.
  - target:
      kind: Deployment
    patch: |
      - op: remove
        path: /spec/replicas
