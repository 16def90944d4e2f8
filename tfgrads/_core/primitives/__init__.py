"""Values with a rule of their own, and compiled kernels."""
