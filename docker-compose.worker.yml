# A worker alone, which joins another machine's Redis and S3 bucket. Use it in place of docker-compose.yml.
# It repeats that file's worker, since versions of Compose disagree on what `extends` does with `depends_on`.
name: gradserve-worker

services:
  worker:
    init: true
    restart: unless-stopped
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    logging:
      driver: json-file
      options: {max-size: 20m, max-file: "5"}
    build:
      context: .
      dockerfile: docker/worker.Dockerfile
      args:
        TORCH_FLAVOUR: cpu
        TORCH_INDEX:
        PYTHON_VERSION: ${GRADSERVE_PYTHON:-3.12}
        GRADSERVE_PYTHON_IMAGE:
    environment:
      GRADSERVE_REDIS_URL: ${GRADSERVE_REDIS_URL:?copy its rediss:// line into .env from /secrets/redis/worker.env in the hub's service}
      GRADSERVE_BLOB_URL: ${GRADSERVE_BLOB_URL:?set it to s3://BUCKET/PREFIX in .env}
      AWS_ACCESS_KEY_ID: ${AWS_ACCESS_KEY_ID:?set the bucket's key in .env}
      AWS_SECRET_ACCESS_KEY: ${AWS_SECRET_ACCESS_KEY:?set the bucket's key in .env}
      AWS_REGION:
      AWS_ENDPOINT_URL:
      AWS_SESSION_TOKEN:
      GRADSERVE_CACHE_DIR: /cache
      GRADSERVE_CACHE_BYTES:
      GRADSERVE_LOG_LEVEL:
      GRADSERVE_LOG_FORMAT:
      GRADSERVE_MIN_FREE_BYTES:
      GRADSERVE_LEASE_SECONDS:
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
    mem_limit: ${GRADSERVE_WORKER_MEMORY:-64g}
    stop_grace_period: ${GRADSERVE_WORKER_GRACE:-10m}
    volumes:
      - cache:/cache
      - /scratch
    healthcheck:
      test: [CMD, python, -m, gradserve.admin.health, worker]
      interval: 10s
      timeout: 25s
      start_period: 5m

volumes:
  cache:
