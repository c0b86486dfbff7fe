apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: inferloom
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: inferloom
  minReplicas: 2
  maxReplicas: 10
  metrics:
    # From ../prometheus-adapter.yaml: a request's mean wait for its batch. 50m is 50 ms.
    - type: Pods
      pods:
        metric:
          name: inferloom_mean_queue_seconds
        target:
          type: AverageValue
          averageValue: 50m
  behavior:
    # Queue time grows far faster than load does, so the plain ratio would overshoot.
    scaleUp:
      policies:
        - type: Percent
          value: 50
          periodSeconds: 60
    scaleDown:
      stabilizationWindowSeconds: 300
      policies:
        - type: Pods
          value: 1
          periodSeconds: 120
