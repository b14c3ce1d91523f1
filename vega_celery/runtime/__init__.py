"""What the caller touches: Vega, the task class, handles and publishing."""
