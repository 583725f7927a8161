"""What ops need from XLA: shardings, the custom primitive and the CPU kernels."""
