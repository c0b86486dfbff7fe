# The server alone, for a cluster with no Prometheus Operator.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - deployment.yaml
  - services.yaml
  - disruption-budget.yaml
labels:
  - pairs:
      app.kubernetes.io/name: inferloom
    includeSelectors: true
configMapGenerator:
  # Any flag can be set here, as its INFERLOOM_* variable.
  - name: inferloom
    literals:
      - INFERLOOM_SOURCES=minilm=hf://Xenova/all-MiniLM-L6-v2
      # Clients look for new pods only when they reconnect.
      - INFERLOOM_MAX_CONNECTION_AGE=60
      - INFERLOOM_DRAIN_DELAY=5
      - INFERLOOM_DRAIN_TIMEOUT=25
