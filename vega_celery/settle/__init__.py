"""Everything that changes a task, each as one transaction with all its consequences."""
