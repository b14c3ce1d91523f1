"""The commands. Celery imports this on every call, so it loads nothing but click until a command runs."""

from vega_celery.cli.program import celery_command, command_for, main

__all__ = ["celery_command", "command_for", "main"]
