"""The ops of a plan, one in each module. `base.Op` is their protocol."""
