from vega_celery.cli import main

main(prog_name="vega")
