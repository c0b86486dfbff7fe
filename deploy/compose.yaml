# The server, Prometheus and Grafana. Settings are in .env.example.
name: inferloom

services:
  inferloom:
    image: inferloom:cpu
    pull_policy: build
    build:
      context: ..
      target: cpu
    command: [serve, /models, --watch, --keep-uploads, /var/lib/inferloom/uploads]
    environment:
      INFERLOOM_ADMIN_TOKEN: ${INFERLOOM_ADMIN_TOKEN:-}
      INFERLOOM_TOKEN: ${INFERLOOM_TOKEN:-}
    ports:
      - 127.0.0.1:${HTTP_PORT:-8000}:8000
      - 127.0.0.1:${GRPC_PORT:-8001}:8001
    volumes:
      - type: bind
        source: ${MODELS:-../examples/digits}
        target: /models
        read_only: true
      - cache:/var/cache/inferloom
      - uploads:/var/lib/inferloom
    cap_drop: [ALL]
    security_opt: [no-new-privileges:true]
    # Longer than --drain-delay and --drain-timeout together.
    stop_grace_period: 35s
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    ports:
      - 127.0.0.1:${PROMETHEUS_PORT:-9090}:9090
    volumes:
      - ./prometheus/prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ./prometheus/alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - prometheus:/prometheus
    configs:
      - source: targets
        target: /etc/prometheus/targets.yaml
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/inferloom.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
    ports:
      - 127.0.0.1:${GRAFANA_PORT:-3000}:3000
    volumes:
      - ./grafana/datasource.yaml:/etc/grafana/provisioning/datasources/inferloom.yaml:ro
      - ./grafana/provider.yaml:/etc/grafana/provisioning/dashboards/inferloom.yaml:ro
      - ./grafana/dashboard.json:/etc/grafana/dashboards/inferloom.json:ro
    restart: unless-stopped

configs:
  targets:
    content: |
      - targets: [inferloom:8002]

volumes:
  cache:
  uploads:
  prometheus:
