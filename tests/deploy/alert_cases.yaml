# For `promtool test rules`: a server with every trouble at once, for twenty minutes.
rule_files: [../../deploy/prometheus/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="inferloom", instance="a"}', values: 0+0x20}
      - {series: 'inferloom_requests_total{instance="a", model="m", outcome="ok"}', values: 0+100x20}
      - {series: 'inferloom_requests_total{instance="a", model="m", outcome="internal"}', values: 0+1x20}
      - {series: 'inferloom_requests_total{instance="a", model="m", outcome="unavailable"}', values: 0+5x20}
      - {series: 'inferloom_queue_duration_seconds_bucket{model="m", le="0.5"}', values: 0+80x20}
      - {series: 'inferloom_queue_duration_seconds_bucket{model="m", le="1"}', values: 0+100x20}
      - {series: 'inferloom_queue_duration_seconds_bucket{model="m", le="+Inf"}', values: 0+100x20}
      - {series: 'inferloom_loads_total{instance="a", outcome="invalid_argument"}', values: 0+1x20}
      - {series: 'inferloom_evictions_total{instance="a", model="m"}', values: 0+3x20}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="InferloomDown"}', value: 1}
          - {labels: '{alertname="InferloomInternalErrors"}', value: 1}
          - {labels: '{alertname="InferloomRefusingRequests"}', value: 1}
          - {labels: '{alertname="InferloomLongQueue"}', value: 1}
          - {labels: '{alertname="InferloomLoadFailed"}', value: 1}
          - {labels: '{alertname="InferloomEvictingOften"}', value: 1}
