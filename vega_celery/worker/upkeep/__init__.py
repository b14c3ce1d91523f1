"""The jobs that every worker runs beside its tasks, with no leader. `schedule.py` lists them all."""
