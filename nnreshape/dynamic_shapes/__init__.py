"""`batch_jit`: tracing with symbolic dimensions, and evaluating the trace on padded arrays."""
