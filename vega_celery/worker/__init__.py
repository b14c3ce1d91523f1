"""What happens in a worker: claim, run, settle, and upkeep."""
