"""From a user's call to a committed row."""
