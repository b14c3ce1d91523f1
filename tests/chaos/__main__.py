import shutil
import sys
import tempfile

import click

from tests.chaos import mutants
from tests.chaos.run import run


@click.command()
@click.option("--seed", default=1, show_default=True)
@click.option("--tasks", default=100_000, show_default=True, help="Go on until there have been this many tasks")
@click.option("--faults", default=200, show_default=True, help="and this many faults,")
@click.option("--limit", default=3600, show_default=True, help="for at most this many seconds.")
@click.option("--pause", default=1.5, show_default=True, help="Seconds between faults, on average.")
@click.option("--workflows", default=30, show_default=True, help="How many are under way at a time.")
@click.option("--only-workflows", is_flag=True, help="With no other work, more of the faults meet a workflow.")
@click.option("--without", type=click.Choice(mutants.NAMES), help="Take a safeguard out; the run should fail.")
def main(without, **size):
    folder = tempfile.mkdtemp(prefix="vega-chaos-")
    report = run(folder, mutant=without and getattr(mutants, without), quiet_limit=30 if without else 120, **size)
    print(f"{report.states.total()} tasks in {report.seconds:.0f} s: {dict(report.states)}")
    print(f"{report.faults.total()} faults: {dict(report.faults)}")
    print(f"{report.runs} runs, {report.recovered} recoveries, {report.cancels} cancels, {report.resumes} resumes")
    print(", ".join(f"{count} {name}" for name, count in report.work.items()))
    print(", ".join(f"{count} {name}" for name, count in report.workflows.items()))
    print(report.summary())
    if report.problems:
        sys.exit(f"The workers' logs, faults.txt, tasks.txt and problems.txt are in {folder}")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
