# Balances connections. Put a gateway or a mesh in front of it to balance each request.
apiVersion: v1
kind: Service
metadata:
  name: inferloom
spec:
  ports:
    - name: grpc
      port: 8001
      targetPort: grpc
      appProtocol: kubernetes.io/h2c
    - name: http
      port: 8000
      targetPort: http
      appProtocol: http
---
# Resolves to every ready pod, for clients that balance by themselves.
apiVersion: v1
kind: Service
metadata:
  name: inferloom-pods
spec:
  clusterIP: None
  ports:
    - name: grpc
      port: 8001
      targetPort: grpc
    - name: http
      port: 8000
      targetPort: http
