"""From a call of a join to its draft."""
