"""The changes that a workflow's body asks for, each with its place in the workflow's record."""
