"""One module for each command, or for a few small ones. `program` imports them by name."""
