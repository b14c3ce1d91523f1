"""Read-only views for the commands and the dashboard: look-ups, folded trees, phrases and JSON."""
