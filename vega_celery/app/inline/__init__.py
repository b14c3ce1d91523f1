"""Eager mode and users' tests: tasks that run in the caller's process, with no broker and no worker."""
