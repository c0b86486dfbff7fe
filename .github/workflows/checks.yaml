name: Checks

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  tests:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0  # tests/compatibility takes the released client from the history
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - run: sudo apt-get update && sudo apt-get install --yes --no-install-recommends prometheus promtool
      - run: bash .ci/run

  stack:
    name: Compose, ${{ matrix.name }}
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    strategy:
      matrix:
        include:
          - {name: one server, files: compose.yaml, servers: 1}
          - {name: replicas, files: "compose.yaml:compose.replicas.yaml", servers: 3}
    defaults:
      run:
        shell: bash
        working-directory: deploy
    env:
      COMPOSE_FILE: ${{ matrix.files }}
      SERVERS: ${{ matrix.servers }}
    steps:
      - uses: actions/checkout@v4
      - run: docker compose up --build --wait
      - name: Read a seven through the published ports
        run: |
          timeout 60 bash -c 'until docker run --rm --network host inferloom:cpu list; do sleep 2; done'
          docker run --rm --interactive --network host inferloom:cpu infer digits - --json \
            < ../examples/digits/seven.json | jq --exit-status '.probabilities[0][7] > 0.9'
          curl --fail --retry 10 --retry-all-errors localhost:8000/v2/models/digits/ready
      - name: Prometheus scrapes every server
        run: |
          for _ in $(seq 30); do
            curl --silent localhost:9090/api/v1/query --data-urlencode 'query=sum(up{job="inferloom"})' \
              | jq --exit-status '.data.result[0].value[1] == env.SERVERS' && exit 0
            sleep 2
          done
          exit 1
      - name: Grafana has the dashboard
        run: curl --fail --retry 20 --retry-delay 2 --retry-all-errors localhost:3000/api/dashboards/uid/inferloom
      - if: failure()
        run: docker compose logs

  cuda-image:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - run: docker build --target cuda --tag inferloom:cuda .
      - run: docker run --rm inferloom:cuda doctor
