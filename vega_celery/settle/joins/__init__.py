"""When a join fires, what it merges, and how it fails or is undone."""
