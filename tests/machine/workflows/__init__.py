"""A second machine, which runs real workflow bodies a call at a time."""
