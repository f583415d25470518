# Redis, the service and one CPU worker. docs/deploy.md says how to start it.
name: gradserve

x-store: &store
  GRADSERVE_REDIS_URL: redis://:${GRADSERVE_REDIS_PASSWORD:?see docs/deploy.md}@redis:6379/0
  GRADSERVE_BLOB_URL: /blobs

x-role: &role
  init: true
  restart: unless-stopped
  volumes:
    - blobs:/blobs
  depends_on:
    redis:
      condition: service_healthy

services:
  redis:
    image: redis:8-alpine
    # With the default `appendfsync everysec`, a killed Redis can lose a change that it has confirmed.
    command:
      [redis-server, --appendonly, "yes", --appendfsync, "no", --requirepass, "${GRADSERVE_REDIS_PASSWORD:?see docs/deploy.md}"]
    environment:
      REDISCLI_AUTH: ${GRADSERVE_REDIS_PASSWORD:?see docs/deploy.md}
    restart: unless-stopped
    volumes:
      - redis:/data
    healthcheck:
      test: ["CMD-SHELL", "redis-cli ping | grep -q PONG"]
      interval: 5s
      retries: 12

  service:
    <<: *role
    build:
      context: .
      dockerfile: docker/service.Dockerfile
    environment:
      <<: *store
      GRADSERVE_API_KEYS: ${GRADSERVE_API_KEYS:?see docs/deploy.md}
    ports:
      - "${GRADSERVE_PUBLISH:-127.0.0.1:8000}:8000"
    healthcheck:
      test: ["CMD", "python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/healthz', timeout=3)"]
      interval: 10s
      start_period: 20s

  worker:
    <<: *role
    build:
      context: .
      dockerfile: docker/worker.Dockerfile
    environment:
      <<: *store
      GRADSERVE_DEVICE: cpu
    # A stopping worker finishes the job in hand. Past this time it is killed, and the job is queued again.
    stop_grace_period: 10m

volumes:
  redis:
  blobs:
