"""Statements that only read, for handles, commands and pages."""
