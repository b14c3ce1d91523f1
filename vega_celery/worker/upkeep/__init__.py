"""The jobs that every worker runs beside its tasks, with no leader."""
