# Values for the prometheus-adapter Helm chart. They give the autoscaler its metric.
rules:
  custom:
    - seriesQuery: inferloom_queue_duration_seconds_count{namespace!="",pod!=""}
      resources:
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
      name:
        as: inferloom_mean_queue_seconds
      # The floor under the divisor makes an idle pod 0, not NaN.
      metricsQuery: >-
        sum by (<<.GroupBy>>) (rate(inferloom_queue_duration_seconds_sum{<<.LabelMatchers>>}[1m]))
        / clamp_min(sum by (<<.GroupBy>>) (rate(inferloom_queue_duration_seconds_count{<<.LabelMatchers>>}[1m])), 0.001)
