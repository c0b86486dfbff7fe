groups:
  - name: inferloom
    rules:
      - alert: InferloomDown
        expr: up{job="inferloom"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is not answering."

      - alert: InferloomInternalErrors
        expr: sum by (instance, model) (increase(inferloom_requests_total{outcome="internal"}[5m])) > 0
        labels: {severity: critical}
        annotations:
          summary: "Requests to {{ $labels.model }} fail inside {{ $labels.instance }}. Its log has the details."

      - alert: InferloomRefusingRequests
        expr: >-
          sum by (model) (rate(inferloom_requests_total{outcome=~"unavailable|resource_exhausted|deadline_exceeded"}[5m]))
          / sum by (model) (rate(inferloom_requests_total[5m]))
          > 0.01
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests to {{ $labels.model }} find no room or time."

      - alert: InferloomLongQueue
        expr: >-
          histogram_quantile(0.95, sum by (model, le) (rate(inferloom_queue_duration_seconds_bucket[5m])))
          > 0.5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "One request in 20 waits {{ $value | humanizeDuration }} for {{ $labels.model }}. Add replicas."

      - alert: InferloomLoadFailed
        expr: sum by (instance) (increase(inferloom_loads_total{outcome!~"ok|cancelled"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "A model failed to load on {{ $labels.instance }}. Its log says why."

      - alert: InferloomEvictingOften
        expr: sum by (instance) (increase(inferloom_evictions_total[10m])) > 20
        labels: {severity: warning}
        annotations:
          summary: "Models keep replacing each other on {{ $labels.instance }}. Raise --memory-limit."
