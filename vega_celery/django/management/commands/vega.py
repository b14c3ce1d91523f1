"""`manage.py vega`: the same program as `vega` and `celery vega`."""

import argparse
from typing import Any

from celery import current_app
from django.core.management.base import BaseCommand

from vega_celery import cli


class Command(BaseCommand):  # type: ignore[misc]
    help = "Inspects and manages tracked Celery tasks."
    requires_system_checks = ()

    def run_from_argv(self, argv: list[str]) -> None:
        self.handle(*argv[2:])

    def add_arguments(self, parser: Any) -> None:
        parser.add_argument("args", nargs=argparse.REMAINDER)

    def handle(self, *args: str, **_: Any) -> None:
        cli.run_with_app(current_app._get_current_object(), list(args), "manage.py vega")  # type: ignore[attr-defined]
