apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: inferloom
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: inferloom
