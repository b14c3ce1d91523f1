"""What `Vega(app)` installs: the facade, the task class, decorators and bootsteps."""
