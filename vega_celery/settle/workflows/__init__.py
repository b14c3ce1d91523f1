"""What follows when a workflow's stretch or run ends: its wait, or its undos."""
