"""Executes plans: dispatch and its caches, lowering, NumPy input and buffer aliasing."""
