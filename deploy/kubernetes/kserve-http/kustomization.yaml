# The runtime inferloom-http. KServe routes to one port of a container, and here that is HTTP's.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../kserve
nameSuffix: -http
patches:
  - target:
      kind: ServingRuntime
    patch: |-
      - op: replace
        path: /spec/containers/0/ports/0
        value: {name: http1, containerPort: 8000, protocol: TCP}
      - op: replace
        path: /spec/protocolVersions
        value: [v2]
