"""What callers and workers share: an app's link to its store, its broker and Celery's result backend."""
