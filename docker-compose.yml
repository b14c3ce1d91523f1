# PostgreSQL, Redis and a worker for the order example. For development: the password is public.
#
#   docker compose up --build --wait
#   docker compose exec worker celery call fulfil --args '[42]'
#   docker compose exec worker vega tree

services:
  postgres:
    image: postgres:17-alpine
    environment:
      POSTGRES_USER: vega
      POSTGRES_PASSWORD: vega
      POSTGRES_DB: shop
    ports:
      - "127.0.0.1:${POSTGRES_PORT:-5432}:5432"
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      # Over TCP, since the image first runs a server for its set-up that listens only on a socket.
      test: ["CMD", "pg_isready", "--host", "127.0.0.1", "--username", "vega", "--dbname", "shop"]
      interval: 2s
      timeout: 3s
      retries: 30

  redis:
    image: redis:7-alpine
    ports:
      - "127.0.0.1:${REDIS_PORT:-6379}:6379"
    healthcheck:
      test: ["CMD", "redis-cli", "ping"]
      interval: 2s
      timeout: 3s
      retries: 30

  worker:
    build: .
    command: ["celery", "worker", "--concurrency", "4", "--loglevel", "INFO"]
    init: true
    environment:
      CELERY_APP: vega_celery.cli.shop
      CELERY_BROKER_URL: redis://redis:6379/0
      VEGA_DATABASE_URL: postgresql://vega:vega@postgres:5432/shop
    depends_on:
      postgres:
        condition: service_healthy
      redis:
        condition: service_healthy
    healthcheck:
      test: ["CMD", "celery", "inspect", "ping", "--timeout", "3"]
      interval: 10s
      timeout: 15s
      retries: 5
      start_period: 20s

volumes:
  postgres:
