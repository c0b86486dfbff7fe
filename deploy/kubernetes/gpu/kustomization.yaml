# The same as ../cpu, with the CUDA image and one GPU for each pod.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../cpu
images:
  - name: inferloom
    newTag: cuda
patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: inferloom
      spec:
        template:
          spec:
            tolerations:
              - key: nvidia.com/gpu
                operator: Exists
                effect: NoSchedule
            containers:
              - name: inferloom
                resources:
                  limits:
                    memory: 8Gi
                    nvidia.com/gpu: "1"
