# Every call goes to the next healthy server among the addresses in REPLICAS. A stream stays on one.
http:
  routers:
    inferloom:
      rule: PathPrefix(`/`)
      middlewares: [retry]
      service: inferloom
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
