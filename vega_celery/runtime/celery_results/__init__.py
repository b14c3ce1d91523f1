"""Celery's side of a task's end: the result backend, events, links, chains and chords."""
