"""Runs a workflow's body against its record."""
