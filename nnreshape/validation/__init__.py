"""Checks what users pass, and converts it to immutable values that can be cache keys."""
