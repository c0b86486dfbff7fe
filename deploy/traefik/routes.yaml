# Every call goes to the next healthy server among the addresses in REPLICAS, for gRPC, or in HTTP_REPLICAS.
# A stream stays on one.
http:
  routers:
    inferloom:
      entryPoints: [grpc]
      rule: PathPrefix(`/`)
      middlewares: [retry]
      service: inferloom
    inferloom-http:
      entryPoints: [http]
      rule: PathPrefix(`/`)
      middlewares: [retry]
      service: inferloom-http
  middlewares:
    # Only a call that reached no server is tried again.
    retry:
      retry:
        attempts: 3
  services:
    inferloom:
      loadBalancer:
        healthCheck:
          mode: grpc
          interval: 1s
          timeout: 2s
        servers:
          # {{ range splitList " " (env "REPLICAS") }}
          - url: "h2c://{{ . }}"
          # {{ end }}
    inferloom-http:
      loadBalancer:
        healthCheck:
          path: /v2/health/ready
          interval: 1s
          timeout: 2s
        servers:
          # {{ range splitList " " (env "HTTP_REPLICAS") }}
          - url: "http://{{ . }}"
          # {{ end }}
