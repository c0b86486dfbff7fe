apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: inferloom
spec:
  annotations:
    prometheus.kserve.io/port: "8002"
    prometheus.kserve.io/path: /metrics
  supportedModelFormats:
    # KServe routes only gRPC to it, so an InferenceService must ask for it by name. ../kserve-http is for HTTP.
    - name: onnx
      version: "1"
      autoSelect: false
  protocolVersions: [v2, grpc-v2]
  containers:
    - name: kserve-container
      image: inferloom:cpu
      args: [serve, "{{.Name}}=/mnt/models", --port=8001, --http-port=8000, --metrics-port=8002, --drain-delay=4]
      ports:
        - name: h2c
          containerPort: 8001
          protocol: TCP
      readinessProbe:
        grpc:
          port: 8001
        periodSeconds: 2
        timeoutSeconds: 3
      resources:
        requests:
          cpu: "2"
          memory: 2Gi
        limits:
          cpu: "2"
          memory: 4Gi
      securityContext:
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        capabilities:
          drop: [ALL]
