"""The commands. Every `celery` command imports this package, so it loads only click until one of ours runs."""

from vega_celery.cli.program import celery_command, command_for, main

__all__ = ["celery_command", "command_for", "main"]
