# A Ray cluster for psfluid on one machine. See docs/operations.md.
#
#   docker compose up -d --build --wait
#   docker compose run --rm train [ARG...]

x-container: &container
  image: psfluid
  pull_policy: never # the head's service builds it
  volumes:
    - ${PSFLUID_DATA:-./data}:/data
    - scratch:/scratch
    - secrets:/secrets
  environment:
    RAY_AUTH_TOKEN_PATH: /secrets/token
    TMPDIR: /scratch # a job's temporary files must reach every node,
    RAY_TMPDIR: /tmp # but Ray's are each node's own
    SLOTS: ${PSFLUID_SLOTS:-2} # the servers or trainers that a node has room for

x-health: &health
  test: [CMD, healthy, 52365/api/local_raylet_healthz]
  interval: 5s
  timeout: 30s
  retries: 5
  start_period: 5m

x-node: &node
  <<: *container
  shm_size: 512m
  restart: unless-stopped
  healthcheck: *health

x-after-head: &after-head
  depends_on:
    head: {condition: service_healthy}

services:
  head:
    <<: *node
    build: {context: ., dockerfile: services/Dockerfile}
    command: [node, head]
    ports: ["127.0.0.1:${PSFLUID_PORT:-8265}:8265"]
    healthcheck:
      <<: *health
      test: [CMD, healthy, 52365/api/local_raylet_healthz, 8265/api/gcs_healthz]

  server:
    <<: [*node, *after-head]
    command: [node, server]
    deploy: {replicas: 2}

  trainer:
    <<: [*node, *after-head]
    command: [node, trainer]
    deploy: {replicas: 2}

  # It has no depends_on, since `run` would then scale the nodes back to their defaults.
  train:
    <<: *container
    profiles: [train]
    entrypoint: [entrypoint, psfluid, submit, --address, "http://head:8265", --cd, /data, --, psfluid, train]
    command: []

  prometheus:
    <<: *after-head
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    group_add: ["8265"] # may read the token: see services/entrypoint
    restart: unless-stopped
    volumes:
      - ./deploy/monitoring/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - secrets:/secrets:ro
      - prometheus:/prometheus

  grafana:
    profiles: [monitoring]
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    depends_on: [prometheus]
    ports: ["127.0.0.1:${PSFLUID_GRAFANA_PORT:-3000}:3000"]
    volumes:
      - ./deploy/monitoring/grafana:/etc/grafana/provisioning:ro
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true" # as a viewer; there is no account
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/provisioning/dashboards/psfluid.json

volumes:
  scratch:
  secrets:
  prometheus:
