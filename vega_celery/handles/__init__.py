"""What a caller holds of a task: the handle, and what it shows."""
