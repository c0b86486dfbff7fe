apiVersion: apps/v1
kind: Deployment
metadata:
  name: inferloom
spec:
  replicas: 2
  strategy:
    rollingUpdate:
      maxUnavailable: 0
  template:
    spec:
      # Longer than INFERLOOM_DRAIN_DELAY and INFERLOOM_DRAIN_TIMEOUT together.
      terminationGracePeriodSeconds: 40
      # Otherwise the Service named inferloom sets INFERLOOM_PORT to a URL.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: inferloom
      containers:
        - name: inferloom
          image: inferloom:cpu
          args: [serve]
          envFrom:
            - configMapRef:
                name: inferloom
            # For INFERLOOM_TOKEN, INFERLOOM_ADMIN_TOKEN and HF_TOKEN.
            - secretRef:
                name: inferloom
                optional: true
          ports:
            - name: grpc
              containerPort: 8001
            - name: http
              containerPort: 8000
            - name: metrics
              containerPort: 8002
          # Health is NOT_SERVING until the models have loaded, so they get ten minutes before liveness counts.
          startupProbe:
            grpc:
              port: 8001
            periodSeconds: 2
            failureThreshold: 300
          readinessProbe:
            grpc:
              port: 8001
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            grpc:
              port: 8001
            periodSeconds: 10
            timeoutSeconds: 5
          # The server starts one compute thread for each CPU of the limit.
          resources:
            requests:
              cpu: "2"
              memory: 2Gi
            limits:
              cpu: "2"
              memory: 4Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: cache
              mountPath: /var/cache/inferloom
            - name: tmp
              mountPath: /tmp
      volumes:
        - name: cache
          emptyDir: {}
        - name: tmp
          emptyDir: {}
