# Servers to point `--store URL` at; docs/stores.md has the URLs. The tests do not need them.
# The passwords are public, so the ports are published on loopback only.
services:
  postgres:
    image: postgres:18
    environment:
      POSTGRES_USER: ninelives
      POSTGRES_PASSWORD: local-only-password
      POSTGRES_DB: ninelives
    ports:
      - "127.0.0.1:55432:5432"
    healthcheck:
      # Over TCP, since the image's set-up runs a passing server on its Unix socket.
      test: ["CMD", "pg_isready", "--host=127.0.0.1", "--username=ninelives"]
      interval: 1s
      timeout: 3s
      retries: 30

  redis:
    image: redis:8
    command: ["redis-server", "--appendonly", "yes", "--requirepass", "local-only-password"]
    environment:
      REDISCLI_AUTH: local-only-password
    ports:
      - "127.0.0.1:56379:6379"
    healthcheck:
      test: ["CMD-SHELL", "redis-cli ping | grep -q PONG"]
      interval: 1s
      timeout: 3s
      retries: 30
