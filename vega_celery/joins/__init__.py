"""When a join fires, and how its values merge."""
