# Gives the trainers this machine's NVIDIA GPUs. It needs the NVIDIA Container Toolkit.
#
#   export COMPOSE_FILE=docker-compose.yml:docker-compose.gpu.yml
#   docker compose up -d --build --wait
#   docker compose run --rm train --device gpu --trainers 1

services:
  head:
    build:
      args: {EXTRAS: cluster gpu}

  trainer:
    environment:
      SLOTS: ${PSFLUID_GPU_SLOTS:-8}
    deploy:
      replicas: 1 # one node has all the GPUs, so that Ray hands each out once
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
