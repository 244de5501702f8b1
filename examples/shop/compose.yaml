services:
  db:
    image: postgres:17
    environment:
      # Nobody but the sandbox's owner can reach its ports.
      POSTGRES_HOST_AUTH_METHOD: trust
    ports: ["5432:5432"]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1]
      start_period: 5m
      start_interval: 2s
      # Frequent checks can keep a sandbox from counting as idle.
      interval: 5m
  web:
    build: .
    ports: ["8080:8080"]
    depends_on:
      db: {condition: service_healthy}
