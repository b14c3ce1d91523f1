"""`manage.py vega`: the same program as `vega` and `celery vega`."""

import argparse
import sys
from contextlib import redirect_stderr, redirect_stdout
from typing import Any

import click
from celery import current_app
from django.core.management.base import BaseCommand, CommandError

from vega_celery import cli

_NAME = "manage.py vega"


class Command(BaseCommand):  # type: ignore[misc]
    help = "Inspect and steer the tasks that vega-celery tracks."
    requires_system_checks = ()

    def run_from_argv(self, argv: list[str]) -> None:
        # Django has acted on these two options already, so they are taken out.
        django_options = argparse.ArgumentParser(prog=_NAME, add_help=False, allow_abbrev=False)
        django_options.add_argument("--settings")
        django_options.add_argument("--pythonpath")
        _, arguments = django_options.parse_known_args(argv[2:])
        _program().main(arguments, _NAME)

    def print_help(self, prog_name: str, subcommand: str) -> None:
        _program().main(["--help"], _NAME, standalone_mode=False)

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("args", nargs=argparse.REMAINDER)

    def handle(self, *args: str, **options: Any) -> None:
        """For `call_command`, which must raise where the program would exit."""
        try:
            with (
                redirect_stdout(options.get("stdout") or sys.stdout),
                redirect_stderr(options.get("stderr") or sys.stderr),
            ):
                status = _program().main(list(args), _NAME, standalone_mode=False)
        except click.ClickException as error:
            raise CommandError(error.format_message(), returncode=error.exit_code) from None
        if status:
            raise CommandError(f"{_NAME} {' '.join(args)} exited with status {status}", returncode=status)


def _program() -> click.Group:
    return cli.command_for(current_app._get_current_object())  # type: ignore[attr-defined]
