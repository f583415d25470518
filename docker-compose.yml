# Redis, the service and a CPU worker: `docker compose up`. docs/how-to/deploy.md is the guide.
name: gradserve

x-confined: &confined
  init: true
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: json-file
    options: {max-size: 20m, max-file: "5"}

x-service-image: &service-image
  context: .
  dockerfile: docker/service.Dockerfile
  args:
    GRADSERVE_PYTHON_IMAGE:

# A variable with no value is taken from .env, if it is there.
x-shared-settings: &shared-settings
  GRADSERVE_REDIS_URL: redis://redis:6379/0
  GRADSERVE_REDIS_PASSWORD_FILE: /secrets/redis/password
  GRADSERVE_BLOB_URL: /blobs
  GRADSERVE_LOG_LEVEL:
  GRADSERVE_LOG_FORMAT:
  GRADSERVE_MIN_FREE_BYTES:
  GRADSERVE_LEASE_SECONDS:

x-after-secrets: &after-secrets
  first-start:
    condition: service_completed_successfully

x-after-redis: &after-redis
  <<: *after-secrets
  redis:
    condition: service_healthy
    restart: true  # stops these before Redis is replaced, so that a worker can still record the jobs in hand

services:
  # Makes Redis's password and the first key, unless they exist, and exits.
  first-start:
    <<: *confined
    build: *service-image
    command: [python, -m, gradserve.admin.first_start, /secrets/redis, /secrets/keys]
    environment:
      GRADSERVE_REDIS_PASSWORD:
      GRADSERVE_REDIS_MEMORY: ${GRADSERVE_REDIS_MEMORY:-4g}
    restart: "no"
    network_mode: none
    mem_limit: 256m
    volumes:
      - redis-secret:/secrets/redis
      - keys:/secrets/keys

  redis:
    <<: *confined
    image: ${GRADSERVE_REDIS_IMAGE:-redis:8-alpine}
    user: redis
    group_add: ["10001"]  # gradserve's, which may read the password
    # With the default `appendfsync everysec`, a killed Redis can lose a change that it has confirmed.
    # `syslog-ident gradserve` lets the service switch to `always` for a moment, before it confirms a job.
    command: [redis-server, /secrets/redis/redis.conf, --port, "6379", --dir, /data, --save, "", --appendonly, "yes", --appendfsync, "no", --syslog-ident, gradserve]
    environment:
      GRADSERVE_REDIS_PASSWORD:  # not read here, but a change then replaces the container
    mem_limit: ${GRADSERVE_REDIS_MEMORY:-4g}
    stop_grace_period: 1m
    volumes:
      - redis:/data
      - redis-secret:/secrets/redis:ro
    depends_on: *after-secrets
    healthcheck:
      test: [CMD-SHELL, 'REDISCLI_AUTH="$$(cat /secrets/redis/password)" redis-cli -p 6379 ping | grep -q PONG']
      interval: 5s
      timeout: 5s
      start_period: 5m  # to load its data

  service:
    <<: *confined
    build: *service-image
    environment:
      <<: *shared-settings
      GRADSERVE_PORT: "8000"
      GRADSERVE_API_KEYS_FILE: /secrets/keys/first
      GRADSERVE_API_KEYS:
      GRADSERVE_METRICS_KEY:
      GRADSERVE_MAX_WAIT_SECONDS:
      GRADSERVE_MAX_BLOB_BYTES:
      GRADSERVE_MAX_JOB_BYTES:
      GRADSERVE_MAX_JOB_DEPTH:
      GRADSERVE_MAX_BATCHES:
      GRADSERVE_MAX_QUEUED_JOBS:
      GRADSERVE_MAX_TENANT_BYTES:
      GRADSERVE_MAX_TENANT_CACHE_BYTES:
      GRADSERVE_KEEP_SECONDS:
    ports:
      - "${GRADSERVE_PUBLISH:-127.0.0.1:8000}:8000"
    mem_limit: ${GRADSERVE_SERVICE_MEMORY:-2g}
    stop_grace_period: 30s
    volumes:
      - blobs:/blobs
      - redis-secret:/secrets/redis:ro
      - keys:/secrets/keys:ro
      - /scratch
    depends_on: *after-redis
    healthcheck:
      test: [CMD, python, -m, gradserve.admin.health, service]
      interval: 10s
      timeout: 10s
      start_period: 1m

  worker:
    <<: *confined
    build:
      context: .
      dockerfile: docker/worker.Dockerfile
      args:
        TORCH_FLAVOUR: cpu
        TORCH_INDEX:
        PYTHON_VERSION: ${GRADSERVE_PYTHON:-3.12}
        GRADSERVE_PYTHON_IMAGE:
    environment:
      <<: *shared-settings
      GRADSERVE_DEVICE: cpu
      GRADSERVE_CPU_SLOTS:
      GRADSERVE_THREADS:
      GRADSERVE_MEMORY_MIB:
      GRADSERVE_SCRATCH_MIB:
      GRADSERVE_MAX_RUN_SECONDS:
      GRADSERVE_CHECKPOINT_SECONDS:
      GRADSERVE_MAX_ARCHIVE_BYTES:
      GRADSERVE_MAX_ARCHIVE_FILES:
      GRADSERVE_MAX_LOG_BYTES:
      GRADSERVE_SANDBOX_IDLE_SECONDS:
      GRADSERVE_REQUIRE_CONFINEMENT:
      GRADSERVE_TRUST_TENANTS:
    # The slots share 80% of this, or of the machine's memory if that is less.
    mem_limit: ${GRADSERVE_WORKER_MEMORY:-64g}
    # A stopping worker finishes the jobs in hand. Past this time it is killed, and they are queued again.
    stop_grace_period: ${GRADSERVE_WORKER_GRACE:-10m}
    volumes:
      - blobs:/blobs
      - redis-secret:/secrets/redis:ro
      - /scratch  # this container's own, and on disk: a tmpfs would take the jobs' memory
    depends_on: *after-redis
    healthcheck:
      test: [CMD, python, -m, gradserve.admin.health, worker]
      interval: 10s
      timeout: 25s
      start_period: 5m

volumes:
  redis:
  blobs:
  redis-secret:
  keys:
