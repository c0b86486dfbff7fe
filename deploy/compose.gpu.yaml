# docker compose -f compose.yaml -f compose.gpu.yaml up
# Needs NVIDIA's driver and Container Toolkit on the host.
services:
  inferloom:
    image: inferloom:cuda
    build:
      target: cuda
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]
