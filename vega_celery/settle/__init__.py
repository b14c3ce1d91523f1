"""The settle step: every change to a task, committed in one transaction with its consequences."""
