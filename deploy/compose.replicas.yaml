# docker compose -f compose.yaml -f compose.replicas.yaml up
# Three servers behind Traefik, which balances each request. For another number, change `replicas` and the three
# lists of names. They are written out so that Traefik needs no access to Docker's socket.
services:
  inferloom:
    deploy:
      replicas: 3
    ports: !reset []
    environment:
      # Time for Traefik's health check to see that a replica is stopping.
      INFERLOOM_DRAIN_DELAY: "4"

  traefik:
    image: traefik:v3.7.1
    command:
      - --entrypoints.http.address=:8000
      - --entrypoints.grpc.address=:8001
      # By default a request must arrive whole within a minute, which would cut every stream.
      - --entrypoints.grpc.transport.respondingtimeouts.readtimeout=0
      - --providers.file.filename=/etc/traefik/routes.yaml
      - --global.checknewversion=false
      - --global.sendanonymoususage=false
    environment:
      REPLICAS: >-
        ${COMPOSE_PROJECT_NAME}-inferloom-1:8001
        ${COMPOSE_PROJECT_NAME}-inferloom-2:8001
        ${COMPOSE_PROJECT_NAME}-inferloom-3:8001
      HTTP_REPLICAS: >-
        ${COMPOSE_PROJECT_NAME}-inferloom-1:8000
        ${COMPOSE_PROJECT_NAME}-inferloom-2:8000
        ${COMPOSE_PROJECT_NAME}-inferloom-3:8000
    ports:
      - 127.0.0.1:${HTTP_PORT:-8000}:8000
      - 127.0.0.1:${GRPC_PORT:-8001}:8001
    volumes:
      - ./traefik/routes.yaml:/etc/traefik/routes.yaml:ro
    depends_on:
      inferloom:
        condition: service_healthy
    restart: unless-stopped

configs:
  targets:
    content: |
      - targets:
          - ${COMPOSE_PROJECT_NAME}-inferloom-1:8002
          - ${COMPOSE_PROJECT_NAME}-inferloom-2:8002
          - ${COMPOSE_PROJECT_NAME}-inferloom-3:8002
