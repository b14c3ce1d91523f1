"""Parcels: many branches that travel in one message."""
