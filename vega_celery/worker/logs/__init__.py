"""Keeps what bodies log, under `vega_log_level`."""
