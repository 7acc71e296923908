"""Fitting what steers by more than a vector: conditions, kernels and manifolds."""
