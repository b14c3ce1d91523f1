"""What changes in Celery's pools: time limits, recycling and shutdown."""
