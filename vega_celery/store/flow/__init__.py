"""The statements of flow control. `lifecycle/flow.py` explains the terms."""
