"""The cancel signal and the cascade."""
