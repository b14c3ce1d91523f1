"""Same-key policies."""
