# Lets other machines' workers reach Redis, over TLS. Goes after docker-compose.yml and docker-compose.s3.yml.
# For the line that their .env needs: docker compose exec service cat /secrets/redis/worker.env
x-address: &address
  GRADSERVE_REDIS_PUBLISH: ${GRADSERVE_REDIS_PUBLISH:?set it to ADDRESS:6379 in .env}
  GRADSERVE_REDIS_HOSTS:

services:
  # Given an address, it makes a certificate for it, and gives Redis `tls-port 6380`.
  first-start:
    environment: *address

  redis:
    environment: *address  # not read here, but a change then replaces the container
    # The plain port is for this machine's containers, and is not published.
    ports:
      - "${GRADSERVE_REDIS_PUBLISH:?set it to ADDRESS:6379 in .env}:6380"
