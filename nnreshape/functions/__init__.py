"""The public functions. Each validates its arguments as its layer does, and executes."""
