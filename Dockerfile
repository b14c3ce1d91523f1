# The worker of docker-compose.yml.
FROM python:3.12-slim

WORKDIR /src
COPY pyproject.toml README.md ./
COPY vega_celery vega_celery
RUN pip install --no-cache-dir ".[postgres]" && useradd --create-home shop

USER shop
WORKDIR /home/shop
CMD ["celery", "-A", "vega_celery.cli.shop", "worker", "--loglevel", "INFO"]
