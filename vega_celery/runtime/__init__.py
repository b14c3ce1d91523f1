"""What callers and workers share."""
