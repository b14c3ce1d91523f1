"""States, events, snapshots and stored formats. No I/O."""
