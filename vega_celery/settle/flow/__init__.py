"""Flow control: pauses, throttles and fair keys. `lifecycle/flow.py` explains the terms."""
